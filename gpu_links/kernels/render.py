"""A program as CUDA C over `sweep.cuh`. The code knows no size.

Phase 2d is the pass of stage d, and phase 2d + 1 the per-channel work that follows it. A launch
runs a range of phases. Stage 0's per-channel values are computed by whoever needs them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpu_links.kernels import compiler
from hetu_bn.kernels import ir
from hetu_bn.kernels.ir import FLOATS, Expr
from hetu_bn.kernels.program import Program, Stage

PACK = 4  # elements that a thread moves at once, where sizes and addresses allow it
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|"}
_OPERATORS |= {"xor": "^", "shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}


class Variant(NamedTuple):
    """Everything that the CUDA C depends on, apart from the program."""

    planes: bool
    accesses: tuple[tuple[int, str], ...]
    batch_loops: int
    outer_loops: int
    width: int  # of a pack: PACK or 1
    table: bool = False  # whether the jobs are in device memory, and not one in the argument


def phases(program: Program) -> list[int]:
    """The numbers of the phases that have work, in order."""
    passes = [2 * d for d, stage in enumerate(program.stages) if stage.pass_roots]
    by_channel = [2 * d + 1 for d in range(len(program.stages) - 1)]
    return sorted(passes + (by_channel or ([1] if program.stages[0].channel_stores else [])))


def render(program: Program, variant: Variant) -> str:
    """The source of a kernel named `run`, whose argument `launch.py` fills in."""
    sizes = {"OPERANDS": program.operand_count, "PLANES": int(variant.planes)}
    sizes |= {"BATCH_LOOPS": variant.batch_loops, "OUTER_LOOPS": variant.outer_loops}
    writer, lines = _Writer(program, dict(variant.accesses)), []
    for phase in phases(program):
        body = writer.channels(phase // 2 + 1) if phase % 2 else writer.elements(phase // 2)
        lines += [f"if (launch.first <= {phase} && {phase} <= launch.last) {{", *body]
        lines += [f"if ({phase} < launch.last) __syncthreads();", "}"]
    jobs = "const Job* jobs; Index count;" if variant.table else "Job job;"
    job = "job_of_block(launch.jobs, launch.count)" if variant.table else "launch.job"
    numbers = f"double parameters[{len(program.parameters)}];" if program.parameters else ""
    return "\n".join(
        [
            *(f"#define {name} {value}" for name, value in sizes.items()),
            f"#define WIDTH {variant.width}",
            compiler.read("sweep.cuh"),
            f"struct Launch {{ Index first, last; {numbers} {jobs} }};",
            *(line for node in program.reductions for line in writer.joiner(node)),
            "KERNEL run(const Launch launch) {",
            f"const Job& job = {job};",
            "const Thread thread(job);",
            *lines,
            "}",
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
    if op == "bitcast":
        return f"bitcast<{node.dtype}>({args[0]})"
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
    name, suffix = "fabs" if op == "abs" else op, "f" if source == "float32" else ""
    return f"{name}{suffix}({', '.join(args)})"


def _of_channel(dtype: str, operand: int) -> str:
    return f"thread.of_channel<{dtype}>({operand}, lane)"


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
        return f"thread.kept<{node.dtype}>({self.program.saved.index(node)}, lane)"

    def _partial(self, node: Expr, part: str) -> str:
        index = self.program.reductions.index(node)
        row = f"{len(self.program.saved)} + {index} * job.parts + {part}"
        return f"thread.kept<{node.dtype}>({row}, lane)"

    def _sum(self, node: Expr) -> str:
        return f"sum{self.program.reductions.index(node)}"

    def _join(self, node: Expr) -> str:
        return f"join{self.program.reductions.index(node)}"

    def _fold(self, node: Expr, target: str) -> str:
        return f"thread.fold<{node.dtype}, {self._join(node)}>({target});"

    def joiner(self, node: Expr) -> list[str]:
        """A function that combines two partial results of a reduction."""
        a, b = (Expr("name", node.dtype) for _ in range(2))
        scope = _Scope(self.program, {a: "a", b: "b"})
        joined = scope.value(ir.COMBINE[node.data](a, b))
        head = f"INLINE {node.dtype} {self._join(node)}({node.dtype} a, {node.dtype} b) {{"
        return [head, *scope.lines, f"return {joined}; }}"]

    def elements(self, depth: int) -> list[str]:
        """The pass of this stage over the elements."""
        stage = self.program.stages[depth]
        own = "[PLANES ? 0 : lane]"
        names = {node: f"c{i}{own}" for i, node in enumerate(stage.coefficients)}
        names |= {node: f"in.p{i}.lanes[lane]" for i, node in enumerate(stage.loads)}
        scope = _Scope(self.program, names)
        before, body, after = self._coefficients(stage, depth), list[str](), list[str]()
        packs, stores = list[str](), list[str]()
        for i, (operand, value, _) in enumerate(stage.stores):
            packs.append(f"Pack<{value.dtype}> out{i};")
            body.append(f"out{i}.lanes[lane] = {scope.value(value)};")
            stores.append(f"thread.store<{self._how(value, operand)}>({operand}, at, out{i});")
        for node in stage.reductions:
            name, start = self._sum(node), _literal(ir.identity(node))
            before += [
                f"{node.dtype} {name}[CHANNELS];",
                f"EACH(lane, CHANNELS) {name}[lane] = {start};",
            ]
            term = scope.value(node.args[0])
            body.append(f"{name}{own} = {self._join(node)}({name}{own}, {term});")
            after += [
                "EACH(lane, CHANNELS) {",
                self._fold(node, f"{name}[lane]"),
                f"if (thread.leads()) {self._partial(node, 'thread.part')} = {name}[lane]; }}",
            ]
        fields = " ".join(f"Pack<{node.dtype}> p{i};" for i, node in enumerate(stage.loads))
        loads = (f"thread.load<{self._how(node, i)}>({i}, at)" for node, i in stage.loads.items())
        return [
            *before,
            f"struct In {{ {fields} }};",
            f"thread.each_pack<{4 if len(stage.loads) == 1 else 2}>(",
            f"[&](const Position& at) {{ return In{{{', '.join(loads)}}}; }},",
            "[&](const Position& at, const In& in) {",
            *packs,
            "EACH(lane, WIDTH) {",
            *scope.lines,
            *body,
            "}",
            *stores,
            "});",
            *after,
        ]

    def _how(self, value: Expr, operand: int) -> str:
        return f"{value.dtype}, {self.accesses[operand].upper()}"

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
        for node in reductions:
            name = scope.names[node] = self._sum(node)
            lines += [
                f"{node.dtype} {name} = {_literal(ir.identity(node))};",
                "for (Index part = thread.member; part < job.parts; part += thread.team)",
                f"{name} = {self._join(node)}({name}, {self._partial(node, 'part')});",
                f"if (job.parts > 1) {self._fold(node, name)}",
            ]
        if depth > 1:
            earlier = (node for node in self.program.saved if node.depth < depth)
            scope.names |= {node: self._saved(node) for node in earlier}
        targets = [(self._saved(n), n) for stage in stages for n in stage.saved if reductions]
        for operand, value, _ in (store for stage in stages for store in stage.channel_stores):
            targets.append((_of_channel(value.dtype, operand), value))
        writes = [f"{target} = {scope.value(node)};" for target, node in targets]
        leader = "if (thread.leads() && !thread.part) {"
        return ["EACH(lane, CHANNELS) {", *lines, leader, *scope.lines, *writes, "} }"]
