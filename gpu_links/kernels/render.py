"""A program as CUDA C over `sweep.cuh`. The code knows no size.

Phase 2d is the pass of stage d, and phase 2d + 1 the per-channel work that follows it. A launch
runs a range of phases. Stage 0's per-channel values are computed by whoever needs them.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpu_links.kernels import compiler
from hetu_bn.kernels import ir
from hetu_bn.kernels.ir import FLOATS, Expr
from hetu_bn.kernels.program import Program, Stage

PACK = 4  # elements that a thread moves at once, where sizes and addresses allow it
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|"}
_OPERATORS |= {"xor": "^", "shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}


class Variant(NamedTuple):
    """All that the code depends on, beside the program."""

    planes: bool
    accesses: tuple[tuple[int, str], ...]
    batch_loops: int
    outer_loops: int
    table: bool = False  # whether the jobs are in device memory, and not one in the argument


def phases(program: Program) -> list[int]:
    """Those that have work."""
    passes = [2 * d for d, stage in enumerate(program.stages) if stage.pass_roots]
    by_channel = [2 * d + 1 for d in range(len(program.stages) - 1)]
    return sorted(passes + (by_channel or [1] * bool(program.stages[0].channel_stores)))


def render(program: Program, variant: Variant) -> str:
    sizes = {"OPERANDS": program.operand_count, "PLANES": int(variant.planes)}
    sizes |= {"BATCH_LOOPS": variant.batch_loops, "OUTER_LOOPS": variant.outer_loops}
    writer, lines = _Writer(program, dict(variant.accesses)), []
    for phase in phases(program):
        body = writer.channels(phase // 2 + 1) if phase % 2 else writer.elements(phase // 2)
        lines += [f"if (launch.first <= {phase} && {phase} <= launch.last) {{", *body]
        lines += [f"if ({phase} < launch.last) __syncthreads();", "}"]
    jobs = "const Job* jobs; Index count;" if variant.table else "Job job;"
    job = "job_of_block(launch.jobs, launch.count)" if variant.table else "launch.job"
    numbers = f"double parameters[{len(program.parameters)}];" * bool(program.parameters)
    return "\n".join(
        [
            *(f"#define {name} {value}" for name, value in sizes.items()),
            compiler.read("sweep.cuh"),
            f"struct Launch {{ Index first, last; {numbers} {jobs} }};",
            *(line for depth in range(len(program.stages) - 1) for line in writer.sums(depth)),
            "template <int WIDTH> INLINE void sweep(const Launch& launch, const Job& job) {",
            "const Thread<WIDTH> thread(job);",
            "[[maybe_unused]] constexpr int CHANNELS = Thread<WIDTH>::CHANNELS;",
            *lines,
            "}",
            f"KERNEL run(const Launch launch) {{ const Job& job = {job};",
            f"if (job.packed) sweep<{PACK}>(launch, job); else sweep<1>(launch, job); }}",
        ]
    )


def _literal(node: Expr) -> str:
    value = node.data
    if node.dtype not in FLOATS:
        return f"({node.dtype}){value % 2**64}ull"
    if math.isfinite(value):
        return f"({node.dtype}){value.hex()}"
    bits = 0x7FC00000 if math.isnan(value) else 0x7F800000 if value > 0 else 0xFF800000
    return f"({node.dtype})__uint_as_float({bits:#x})"


def _operation(node: Expr, args: Sequence[str]) -> str:
    op, source = node.op, node.args[-1].dtype
    if op == "cast":
        return f"cast<{node.dtype}, {source}>({args[0]})"
    if op == "select":
        return "{} ? {} : {}".format(*args)
    if source not in FLOATS and op == "abs":
        return f"{args[0]} > 0 ? (uint64){args[0]} : 0 - (uint64){args[0]}"
    if source not in FLOATS and op in ("add", "sub", "mul", "neg", "shl"):
        args = [f"(uint64){arg}" for arg in args]  # which wraps around, as NumPy's integers do
    if op == "neg":
        return f"0 - {args[0]}" if source not in FLOATS else f"-{args[0]}"
    if op in _OPERATORS:
        return f" {_OPERATORS[op]} ".join(args)
    return f"{'fabs' if op == 'abs' else op}{'f' * (source == 'float32')}({', '.join(args)})"


def _of_channel(dtype: str, operand: int) -> str:
    return f"thread.template of_channel<{dtype}>({operand}, lane)"


class _Scope:
    """Straight-line code. `names` has the values that are known in it."""

    def __init__(self, program: Program, names: dict[Expr, str]) -> None:
        self.program, self.names, self.lines = program, names, list[str]()

    def value(self, root: Expr) -> str:
        for node in ir.walk([root], known=self.names):
            if node.op == "constant":
                self.names[node] = f"({_literal(node)})"
            elif node.op == "parameter":
                self.names[node] = f"launch.parameters[{self.program.parameters.index(node)}]"
            elif node.op == "load":
                self.define(node, _of_channel(node.dtype, node.data))
            else:
                self.define(node, _operation(node, [self.names[arg] for arg in node.args]))
        return self.names[root]

    def define(self, node: Expr, text: str) -> None:
        self.names[node] = f"v{len(self.names)}"
        self.lines.append(f"const {node.dtype} {self.names[node]} = {text};")


class _Writer:
    def __init__(self, program: Program, accesses: dict[int, str]) -> None:
        self.program, self.accesses = program, accesses

    def _saved(self, node: Expr) -> str:
        return f"thread.template kept<{node.dtype}>({self.program.saved.index(node)}, lane)"

    def _partial(self, node: Expr, part: str) -> str:
        index = self.program.reductions.index(node)
        row = f"{len(self.program.saved)} + {index} * job.parts + {part}"
        return f"thread.template kept<{node.dtype}>({row}, lane)"

    def sums(self, depth: int) -> list[str]:
        """A struct of the running reductions of one pass."""
        reductions, scope = self.program.stages[depth].reductions, _Scope(self.program, {})
        for i, node in enumerate(reductions):
            ours, theirs = (Expr("name", node.dtype) for _ in range(2))
            scope.names |= {ours: f"s{i}", theirs: f"other.s{i}"}
            joined = scope.value(ir.COMBINE[node.data](ours, theirs))
            scope.lines.append(f"s{i} = {joined};")
        fields = " ".join(f"{node.dtype} s{i};" for i, node in enumerate(reductions))
        none = ", ".join(_literal(ir.identity(node)) for node in reductions)
        return [
            f"struct Sums{depth} {{ {fields}",
            f"INLINE static Sums{depth} none() {{ return {{{none}}}; }}",
            f"INLINE void join(const Sums{depth}& other) {{",
            *scope.lines,
            "} };",
        ]

    def elements(self, depth: int) -> list[str]:
        stage = self.program.stages[depth]
        own = "[PLANES ? 0 : lane]"
        names = {node: f"c{i}{own}" for i, node in enumerate(stage.coefficients)}
        names |= {node: f"in.p{i}.lanes[lane]" for i, node in enumerate(stage.loads)}
        scope = _Scope(self.program, names)
        values = [scope.value(root) for root in stage.pass_roots]
        body = [
            *scope.lines,
            *(f"out{i}.lanes[lane] = {v};" for i, v in enumerate(values[: len(stage.stores)])),
        ]
        before, after = self._coefficients(stage, depth), []
        if stage.reductions:
            before += [
                f"Sums{depth} sums[CHANNELS];",
                f"EACH(lane, CHANNELS) sums[lane] = Sums{depth}::none();",
            ]
            body.append(f"sums{own}.join({{{', '.join(values[len(stage.stores) :])}}});")
            partials = (
                f"{self._partial(n, 'thread.part')} = sums[lane].s{i};"
                for i, n in enumerate(stage.reductions)
            )
            after = [
                "EACH(lane, CHANNELS) {",
                "thread.fold(sums[lane]);",
                "if (thread.leads()) {",
                *partials,
                "} }",
            ]
        fields = " ".join(f"Pack<{node.dtype}, WIDTH> p{i};" for i, node in enumerate(stage.loads))
        loads = (self._move("load", node.dtype, operand) for node, operand in stage.loads.items())
        stores = [(i, store.value.dtype, store.operand) for i, store in enumerate(stage.stores)]
        return [
            *before,
            f"struct In {{ {fields} }};",
            f"thread.template each_pack<{4 if len(stage.loads) == 1 else 2}>(",
            f"[&](const Position& at) {{ return In{{{', '.join(loads)}}}; }},",
            "[&](const Position& at, const In& in) {",
            *(f"Pack<{dtype}, WIDTH> out{i};" for i, dtype, _ in stores),
            "EACH(lane, WIDTH) {",
            *body,
            "}",
            *(
                self._move("store", dtype, operand, f", out{i}") + ";"
                for i, dtype, operand in stores
            ),
            "});",
            *after,
        ]

    def _move(self, verb: str, dtype: str, operand: int, more: str = "") -> str:
        return f"thread.template {verb}<{dtype}, {self.accesses[operand].upper()}>({operand}, at{more})"

    def _coefficients(self, stage: Stage, depth: int) -> list[str]:
        scope = _Scope(self.program, {})
        for i, node in enumerate(stage.coefficients):
            value = self._saved(node) if depth and node.level else scope.value(node)
            scope.lines.append(f"c{i}[lane] = {value};")
        arrays = (f"{node.dtype} c{i}[CHANNELS];" for i, node in enumerate(stage.coefficients))
        return [*arrays, "EACH(lane, CHANNELS) {", *scope.lines, "}"]

    def channels(self, depth: int) -> list[str]:
        """The per-channel work of this stage; for stage 1, with that of stage 0."""
        stages, lines = self.program.stages[0 if depth == 1 else depth : depth + 1], []
        reductions, scope = self.program.stages[depth - 1].reductions, _Scope(self.program, {})
        if reductions:
            partials = ", ".join(self._partial(node, "part") for node in reductions)
            lines = [
                f"auto sums = Sums{depth - 1}::none();",
                "for (Index part = thread.member; part < job.parts; part += thread.team)",
                f"sums.join({{{partials}}});",
                "if (job.parts > 1) thread.fold(sums);",
            ]
        scope.names |= {node: f"sums.s{i}" for i, node in enumerate(reductions)}
        if depth > 1:
            scope.names |= {
                node: self._saved(node) for node in self.program.saved if node.depth < depth
            }
        targets: Iterable[tuple[str, Expr]] = [
            *((self._saved(node), node) for stage in stages for node in stage.saved if reductions),
            *(
                (
                    _of_channel(store.value.dtype, store.operand),
                    store.value,
                )
                for stage in stages
                for store in stage.channel_stores
            ),
        ]
        writes = [f"{target} = {scope.value(node)};" for target, node in targets]
        leader = "if (thread.leads() && !thread.part) {"
        return ["EACH(lane, CHANNELS) {", *lines, leader, *scope.lines, *writes, "} }"]
