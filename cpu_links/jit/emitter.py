"""Writes one LLVM function from expressions, loops and branches.

An expression is written out where it is first needed, and is known for the rest of that block.
It is a vector if any of its arguments is one. Addresses are int64.

A helper that "yields in a loop" is a generator. It writes the head of a loop, yields once so that
the body of the caller's `for` statement writes the loop's body, and then closes the loop.
"""

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cpu_links.jit import functions, target
from hetu_bn.kernels import ir
from hetu_bn.kernels.ir import FLOATS, HALVES, Expr, Level, Operand

_INTEGER_OPS = {"div": ("sdiv", "udiv"), "rem": ("srem", "urem"), "shr": ("ashr", "lshr")}
_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "fmod": "frem"}
_INTRINSICS = {"abs": "fabs", "fma": "fmuladd"} | {
    name: name for name in ("sqrt", "floor", "copysign", "pow", "sin", "cos")
}
# Without the second, LLVM would halve 512-bit vectors on some CPUs.
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512"'
_ORDERED = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}


class _Register(NamedTuple):
    name: str
    width: int


def _type(dtype: str, width: int = 1) -> str:
    named = {"float32": "float", "float64": "double", "bool": "i1"}
    scalar = named.get(dtype) or f"i{8 * ir.size_of(dtype)}"
    return scalar if width == 1 else f"<{width} x {scalar}>"


def _literal(node: Expr, width: int) -> str:
    text = str(node.data)
    if node.dtype in FLOATS:
        text = "0x" + struct.pack(">d", np.dtype(node.dtype).type(node.data)).hex()
    return text if width == 1 else f"<{', '.join([f'{_type(node.dtype)} {text}'] * width)}>"


def integer(value: Operand) -> Expr:
    return value if isinstance(value, Expr) else ir.constant(value, "int64")


@dataclass
class Loop:
    """`carried` holds values that pass from each round to the next, and afterwards their last."""

    index: Expr
    carried: list[Expr]
    goes_on: Expr | None = None  # if it is set, the loop also ends after a round where it is false


class Emitter:
    """The function takes so many int64 `arguments`.

    With `shares_functions`, exp, erf and the like are written once each and called. That runs a
    little slower than writing each use out, and compiles faster.
    """

    def __init__(self, arguments: int = 0, shares_functions: bool = False) -> None:
        self._shares_functions = shares_functions
        self._functions: dict[str, str] = {}  # their definitions, by name
        self._lines: list[str] = []
        self._declarations: set[str] = set()
        self._known: dict[Expr, _Register] = {}
        self._numbers = itertools.count()
        self._start("entry")
        self.arguments = [self._value("int64", _Register(f"%a{i}", 1)) for i in range(arguments)]

    def source(self, result: Expr | None = None) -> str:
        returned = "void" if result is None else self._typed(result)
        parameters = ", ".join(map(self._typed, self.arguments))
        head = f"define {returned.split()[0]} @kernel({parameters}) {_ATTRIBUTES} {{"
        before = *sorted(self._declarations), *self._functions.values(), "!0 = !{i32 1}"
        return "\n".join([*before, head, *self._lines, f"ret {returned} }}"])

    def let(self, node: Operand, width: int = 1) -> Expr:
        """Computes it here. A scalar is repeated to `width` lanes."""
        node = integer(node)
        width = max(width, self.width_of(node))
        return self._value(node.dtype, _Register(self._name(node, width), width))

    def bind(self, node: Expr, value: Expr) -> None:
        """For the rest of the block, `value` stands for the node."""
        self._known[node] = self._register(self.let(value))

    def width_of(self, node: Expr) -> int:
        return self._register(node).width

    # Memory.

    def load(self, address: Expr, dtype: str = "int64", width: int = 1) -> Expr:
        if dtype == "bool":
            return self.load(address, "uint8", width).ne(0)
        kind = _type(dtype, width)
        return self._write(dtype, width, f"load {kind}, {self._pointer(address, kind)}, align 1")

    def store(self, address: Expr, value: Expr, width: int = 1, streamed: bool = False) -> None:
        """A `streamed` store goes past the cache, and must fill whole cache lines.

        On x86, other threads see it after the atomic instruction that ends each piece of a kernel.
        """
        value = value.astype("uint8") if value.dtype == "bool" else value
        width = max(width, self.width_of(value))
        pointer = self._pointer(address, _type(value.dtype, width))
        manner = "align 64, !nontemporal !0" if streamed else "align 1"
        self._lines.append(f"store {self._typed(value, width)}, {pointer}, {manner}")

    def local(self, count: int) -> Expr:
        """The address of so many integers on this thread's stack. Not for use inside a loop."""
        pointer = self._write("int64", 1, f"alloca i64, i32 {count}").data.name
        return self._write("int64", 1, f"ptrtoint i64* {pointer} to i64")

    def read(self, address: Expr, dtype: str, width: int, access: str, stride: Expr) -> Expr:
        """A vector whose lanes are "dense", all the "same", or "strided"."""
        if access == "strided":
            return self.gather([address + stride * lane for lane in range(width)], dtype)
        return self.load(address, dtype, width if access == "dense" else 1)

    def gather(self, addresses: Sequence[Expr], dtype: str) -> Expr:
        return self.vector([self.load(address, dtype) for address in addresses])

    def vector(self, lanes: Sequence[Expr]) -> Expr:
        dtype, width = lanes[0].dtype, len(lanes)
        vector = self.let(lanes[0], width)
        for index, lane in list(enumerate(lanes))[1:]:
            operands = f"{self._typed(vector)}, {self._typed(lane)}, i32 {index}"
            vector = self._write(dtype, width, f"insertelement {operands}")
        return vector

    def lanes(self, vector: Expr, start: int, count: int = 1) -> Expr:
        whole = self._typed(vector)
        if count == self.width_of(vector):
            return vector
        if count == 1:
            return self._write(vector.dtype, 1, f"extractelement {whole}, i32 {start}")
        return self.shuffle(vector, vector, range(start, start + count))

    def across(self, vector: Expr, join: Callable[[Expr, Expr], Expr], width: int = 1) -> Expr:
        """Joins a vector's halves until so many lanes are left."""
        while (half := self.width_of(vector) // 2) >= width:
            vector = join(self.lanes(vector, 0, half), self.lanes(vector, half, half))
        return self.let(vector)

    def shuffle(self, first: Expr, second: Expr, places: Sequence[int]) -> Expr:
        """These lanes of the two vectors, which are counted one after the other."""
        picks = ", ".join(f"i32 {place}" for place in places)
        operands = f"{self._typed(first)}, {self._typed(second)}, <{len(places)} x i32> <{picks}>"
        return self._write(first.dtype, len(places), f"shufflevector {operands}")

    def prefetch(self, address: Expr, level: int) -> None:
        """Starts a cache line on its way to the cache of this level. Any address is harmless."""
        self._declarations.add("declare void @llvm.prefetch.p0i8(i8*, i32, i32, i32)")
        line = self._pointer(address, "i8")
        self._lines.append(f"call void @llvm.prefetch.p0i8({line}, i32 0, i32 {4 - level}, i32 1)")

    def call(self, function: Expr, *arguments: Expr) -> Expr:
        """Calls the C function at this address. Its result is a C int."""
        signature = f"i32 ({', '.join(_type(argument.dtype) for argument in arguments)})"
        callee = self._pointer(function, signature).split()[-1]
        given = ", ".join(map(self._typed, arguments))
        return self._write("int32", 1, f"call i32 {callee}({given})").astype("int64")

    # Integers that threads share.

    def acquire(self, address: Expr) -> Expr:
        """A load. What was written before the `release` of that value can be read after it."""
        pointer = self._pointer(address, "i64")
        return self._write("int64", 1, f"load atomic i64, {pointer} acquire, align 8")

    def release(self, address: Expr, value: Expr) -> None:
        operands = f"{self._typed(value)}, {self._pointer(address, 'i64')}"
        self._lines.append(f"store atomic {operands} release, align 8")

    def atomic(self, op: str, address: Expr, value: Operand) -> Expr:
        """Applies "add", "sub" or "xchg", and returns what the address held."""
        operands = f"{self._pointer(address, 'i64')}, {self._typed(integer(value))}"
        return self._write("int64", 1, f"atomicrmw {op} {operands} acq_rel")

    def swap(self, address: Expr, old: Expr, new: Expr) -> Expr:
        """Stores `new` if the address still holds `old`, and returns whether it did."""
        operands = f"{self._pointer(address, 'i64')}, {self._typed(old)}, {self._typed(new)}"
        pair = self._write("", 1, f"cmpxchg {operands} acq_rel acquire").data.name
        return self._write("bool", 1, f"extractvalue {{i64, i1}} {pair}, 1")

    def fence(self) -> None:
        """Later loads wait until other threads can see the earlier stores."""
        self._lines.append("fence seq_cst")

    # Control.

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        """What is computed or bound inside is forgotten afterwards."""
        outside = self._known.copy()
        yield
        self._known = outside

    @contextlib.contextmanager
    def loop(
        self, start: Operand, stop: Operand, step: Operand = 1, carried: Sequence[Expr] = ()
    ) -> Iterator[Loop]:
        start, stop, step = (self.let(bound) for bound in (start, stop, step))
        first = [self.let(value) for value in (start, *carried)]
        before, (body, after) = self._label, self._labels(2)
        self._branch(start < stop, body, after)
        self._start(body)
        phis = [self._write(value.dtype, self.width_of(value), "phi") for value in first]
        at, loop = len(self._lines) - len(phis), Loop(phis[0], phis[1:])
        with self.block():
            yield loop
            pairs = zip((phis[0] + step, *loop.carried), first, strict=True)
            latest = [self.let(value, self.width_of(like)) for value, like in pairs]
            last, goes_on = self._label, latest[0] < stop
            self._branch(goes_on if loop.goes_on is None else goes_on & loop.goes_on, body, after)
        self._start(after)
        loop.carried = []
        for index, (old, new) in enumerate(zip(first, latest, strict=True)):
            sources = f" {_type(old.dtype, old.data.width)} "
            sources += f"[{old.data.name}, %{before}], [{new.data.name}, %{last}]"
            self._lines[at + index] += sources
            if index:
                loop.carried.append(self._write(old.dtype, old.data.width, f"phi{sources}"))

    @contextlib.contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        body, after = self._labels(2)
        self._branch(condition.astype("bool"), body, after)
        self._start(body)
        with self.block():
            yield
        self._lines.append(f"br label %{after}")
        self._start(after)

    def maybe(
        self, condition: Expr, carried: Sequence[Expr]
    ) -> contextlib.AbstractContextManager[Loop]:
        """Like `when`, for a block that gives values. They stay as they are if it does not run."""
        return self.loop(0, condition.astype("int64"), 1, carried)

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(count)]

    def _start(self, label: str) -> None:
        self._label = label
        self._lines.append(f"{label}:")

    def _branch(self, condition: Expr, then: str, otherwise: str) -> None:
        self._lines.append(f"br {self._typed(condition)}, label %{then}, label %{otherwise}")

    # Expressions.

    @staticmethod
    def _value(dtype: str, register: _Register) -> Expr:
        return Expr("register", dtype, data=register, level=Level.ELEMENT)

    def _write(self, dtype: str, width: int, instruction: str) -> Expr:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return self._value(dtype, _Register(name, width))

    def _pointer(self, address: Expr, kind: str) -> str:
        pointer = self._write("int64", 1, f"inttoptr {self._typed(address)} to {kind}*")
        return f"{kind}* {pointer.data.name}"

    def _name(self, node: Expr, width: int) -> str:
        if node.op == "constant":
            return _literal(node, width)
        name, own = self._register(node)
        if own == width:
            return name
        kind = _type(node.dtype, width)
        one = self._write("", 1, f"insertelement {kind} undef, {self._typed(node)}, i32 0")
        picks = f"{kind} undef, <{width} x i32> zeroinitializer"
        return str(self._write("", 1, f"shufflevector {kind} {one.data.name}, {picks}").data.name)

    def _typed(self, node: Expr, width: int = 0) -> str:
        width = width or self.width_of(node)
        return f"{_type(node.dtype, width)} {self._name(node, width)}"

    def _register(self, root: Expr) -> _Register:
        if root.op == "register":
            register: _Register = root.data
            return register
        if root.op == "constant":
            return _Register(_literal(root, 1), 1)
        if root not in self._known:
            for node in ir.walk([root], known=self._known):
                if node.op not in ("register", "constant"):
                    self._known[node] = self._register(self._compute(node))
        return self._known[root]

    def _compute(self, node: Expr) -> Expr:
        op, dtype, source = node.op, node.dtype, node.args[-1].dtype
        width = max(map(self.width_of, node.args))
        if op in functions.FUNCTIONS and self._shares_functions:
            return self._call_shared(node, width)
        if (op, dtype, width) == ("exp", "float32", 16) and target.HAS_AVX512:
            return functions.exp(self.let(node.args[0]), has_ldexp=True)
        if op in functions.FUNCTIONS:
            return functions.FUNCTIONS[op](*map(self.let, node.args))
        if op == "cast":
            return self._cast(self.let(node.args[0]), dtype)
        if source not in FLOATS and op in ("neg", "abs"):
            (x,) = node.args
            return 0 - x if op == "neg" else ir.select(x < 0, 0 - x, x)
        kind, typed = _type(dtype, width), [self._typed(arg, width) for arg in node.args]
        unsigned = not source.startswith("int")
        if op in _INTRINSICS:
            lanes = f"v{width}" if width > 1 else ""
            function = f"@llvm.{_INTRINSICS[op]}.{lanes}f{dtype[-2:]}"
            self._declarations.add(f"declare {kind} {function}({', '.join([kind] * len(typed))})")
            text = f"call {kind} {function}({', '.join(typed)})"
        elif op == "ldexp":
            function = f"{kind} @llvm.x86.avx512.mask.scalef.ps.512"
            self._declarations.add(f"declare {function}({kind}, {kind}, {kind}, i16, i32)")
            text = f"call {function}({', '.join(typed)}, {kind} undef, i16 -1, i32 4)"
        elif op in ("select", "neg"):
            text = f"{'fneg' if op == 'neg' else op} {', '.join(typed)}"
        elif op == "bitcast":
            text = f"bitcast {typed[0]} to {kind}"
        else:
            if source in FLOATS:
                op = f"fcmp {_ORDERED[op]}" if op in _ORDERED else _FLOAT_OPS[op]
            elif op in _ORDERED:
                op = f"icmp {op}" if op in ("eq", "ne") else f"icmp {'su'[unsigned]}{op}"
            elif op in _INTEGER_OPS:
                op = _INTEGER_OPS[op][unsigned]
            text = f"{op} {typed[0]}, {typed[1].removeprefix(_type(source, width))}"
        return self._write(dtype, width, text)

    def _call_shared(self, node: Expr, width: int) -> Expr:
        kind, name = _type(node.dtype, width), f"@{node.op}.{node.dtype}.{width}"
        if name not in self._functions:
            body, names = Emitter(), [f"%x{i}" for i in range(len(node.args))]
            args = tuple(self._value(node.dtype, _Register(each, width)) for each in names)
            result = body._typed(Expr(node.op, node.dtype, args))
            parameters = ", ".join(f"{kind} {each}" for each in names)
            head = f"define internal {kind} {name}({parameters}) {_ATTRIBUTES} {{"
            self._functions[name] = "\n".join([head, *body._lines, f"ret {result} }}"])
            self._declarations |= body._declarations
        given = ", ".join(self._typed(arg, width) for arg in node.args)
        return self._write(node.dtype, width, f"call {kind} {name}({given})")

    def _cast(self, x: Expr, dtype: str) -> Expr:
        width, sign = self.width_of(x), "s" if x.dtype.startswith("int") else "u"
        kind, typed = _type(dtype, width), self._typed(x)
        if "float16" in (x.dtype, dtype) and target.CONVERTS_HALVES:
            half = "half" if width == 1 else f"<{width} x half>"
            steps = ("bitcast", "fpext") if dtype == "float32" else ("fptrunc", "bitcast")
            between = self._write("", width, f"{steps[0]} {typed} to {half}")
            return self._write(dtype, width, f"{steps[1]} {half} {between.data.name} to {kind}")
        if x.dtype in HALVES or dtype in HALVES:
            return functions.widen(x) if dtype == "float32" else functions.narrow(x, dtype)
        growth = ir.size_of(dtype) - ir.size_of(x.dtype) + (x.dtype == "bool")
        if x.dtype in FLOATS:
            op = "fptosi" if dtype not in FLOATS else "fpext" if growth > 0 else "fptrunc"
        elif dtype in FLOATS:
            op = f"{sign}itofp"
        else:
            op = "bitcast" if not growth else "trunc" if growth < 0 else "sz"[sign == "u"] + "ext"
        return self._write(dtype, width, f"{op} {typed} to {kind}")
