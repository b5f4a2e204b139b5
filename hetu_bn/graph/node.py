"""Op, the node of a graph."""

from __future__ import annotations

import copy
import functools
import html
import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

from hetu_bn.core.dtypes import DType, promote
from hetu_bn.core.errors import GraphError, GraphTypeError, ShapeError
from hetu_bn.core.placement import Context, Ctx, as_context, context, get_current_context
from hetu_bn.core.shapes import FREE, Shape
from hetu_bn.graph import pickling
from hetu_bn.graph.origin import Origin, current_origin, with_origin

_Error = TypeVar("_Error", bound=Exception)
_T = TypeVar("_T")
_ids = itertools.count()

# The few ops that operators and autodiff build. `hetu_bn.ops` fills this in, being a layer above.
builders: dict[str, Callable[..., Op]] = {}


def _operator(symbol: str) -> Callable[[Op, object], Op]:
    return lambda node, other: builders[symbol](node, other)


def _reflected(symbol: str) -> Callable[[Op, object], Op]:
    return lambda node, other: builders[symbol](other, node)


def _name_of(node: Op) -> str:
    from hetu_bn.graph.names import name_of  # which needs this module

    return name_of(node)


class _replaceable(Generic[_T]):
    """Like `property`, but a user's op may store an attribute of its own under the same name."""

    def __init__(self, getter: Callable[[Any], _T]) -> None:
        self.getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, node: Op | None, owner: type | None = None) -> _T:
        return cast(_T, self) if node is None else self.getter(node)


class Op:
    """A node: inputs, attributes and a name. It never changes and holds no run-time state.

    Operators, indexing and the methods below build new nodes, with NumPy's meaning:

    >>> x = ht.placeholder_op("x", shape=(None, 3, 4))
    >>> (x.sum(1) > 0).T.shape
    (4, None)

    `name` is the one that it was given, or else that of its layer or its op. It may repeat; tables,
    pictures and errors number the repeats, as `state_dict` does.

    Subclass it with `infer_shape`, `gradient` and `compute` to add an op of your own.
    """

    # Inputs that are read for their shape alone: they need no value and get no gradient.
    shape_inputs: tuple[int, ...] = ()
    # Inputs that are variables which the op keeps up to date itself, so no optimizer should.
    state_inputs: tuple[int, ...] = ()
    # Which output of its first input the op reads. A node stands for its own output 0.
    output_index: ClassVar[int] = 0
    # Whether a run that holds this op is a training run.
    implies_training: ClassVar[bool] = False

    __array_ufunc__ = None  # `array + node` comes to __radd__
    _FIXED = frozenset({"inputs", "ctx", "op_type", "id", "origin", "dtypes", "static_shapes"})

    static_shapes: tuple[Shape, ...] | None = None

    def __init__(
        self, op_type: type, inputs: Sequence[Op], ctx: Ctx = None, *, name: str | None = None
    ) -> None:
        inputs = tuple(inputs)
        for node in inputs:
            if isinstance(node, _Comparison):
                node.build()  # so that it is older than its reader
        self.id = next(_ids)
        self.op_type = op_type.__name__
        self.origin: Origin = current_origin(self)
        self.name = self.origin.default_name(self.op_type) if name is None else str(name)
        self.ctx: Context | None = get_current_context() if ctx is None else as_context(ctx)
        self.inputs = tuple(node for node in inputs if isinstance(node, Op))  # an error walks them
        for position, node in enumerate(inputs):
            if not isinstance(node, Op):
                found = type(node).__name__
                raise self.error(GraphTypeError, f"input {position} must be a node, got {found}")
            if not node.dtypes and position not in self.shape_inputs:
                raise self.error(GraphError, f"input {position}, {_name_of(node)}, has no value")
        self.dtypes: tuple[DType, ...] = self.output_dtypes()

    def __setattr__(self, name: str, value: object) -> None:
        if name in self._FIXED and name in self.__dict__:
            raise AttributeError(f"nodes are immutable: cannot set {name} of {self.name}")
        super().__setattr__(name, value)

    # By identity, so that a node can be a key while it is unpickled and has no attributes yet.
    __hash__ = object.__hash__

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__)
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduce(self)

    def __setstate__(self, state: tuple[pickling.Loader, list[Op], dict[str, Any]]) -> None:
        loader, _, attributes = state
        self.__dict__.update(attributes)
        loader.finish(_ids)

    # What a subclass defines.

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        """The output's shape, from the shape of each input."""
        raise self.error(GraphError, "the class must define infer_shape(input_shapes)")

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        """Builds each input's gradient from the output's: a list with a node or None for each."""
        raise self.error(GraphError, "the class must define gradient(output_grad)")

    def compute(
        self, input_vals: Sequence[Any], output_val: Any, stream_handle: Any = None
    ) -> None:
        """Writes the result into `output_val`. It and the `input_vals` are NDArrays."""
        raise self.error(GraphError, "the class must define compute(input_vals, output_val)")

    # The same rules in their general form, for ops with several outputs or none.

    def output_dtypes(self) -> tuple[DType, ...]:
        """The type of each output. By default there is one, of the inputs' widest type."""
        return (promote(node.dtype for node in self.value_inputs),)

    def output_shapes(self, input_shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        """The shape of each output."""
        return (self.infer_shape(input_shapes),)

    def pullback(self, grads: Sequence[Op | None], wanted: Sequence[bool]) -> Sequence[Op | None]:
        """From each output's gradient to each input's; only the `wanted` ones are used."""
        assert grads[0] is not None
        return self.gradient(grads[0])

    # What a node says about itself.

    @property
    def dtype(self) -> DType:
        """The NumPy type of the elements."""
        return self.dtypes[0]

    @property
    def value_inputs(self) -> list[Op]:
        """The inputs whose values are read, and not only their shapes."""
        return [node for i, node in enumerate(self.inputs) if i not in self.shape_inputs]

    @property
    def static_shape(self) -> tuple[int | None, ...] | None:
        """The shape as far as it is known without feeds: None for a free axis, or for all of it."""
        if not self.static_shapes:
            return None
        return tuple(None if size is FREE else size for size in self.static_shapes[0])

    @_replaceable
    def shape(self) -> tuple[int | None, ...] | None:
        """The size of each axis, or None where only a feed can tell. None if no rank is known."""
        return self.static_shape

    @_replaceable
    def ndim(self) -> int | None:
        """The number of axes, or None if only a feed can tell."""
        return len(self.static_shapes[0]) if self.static_shapes else None

    def checked_shapes(self, input_shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        """`output_shapes`, with this node's name and line in any ShapeError."""
        try:
            return self.output_shapes(input_shapes)
        except ShapeError as error:
            raise self.error(ShapeError, str(error)) from None

    def error(self, kind: type[_Error], problem: str) -> _Error:
        """An exception that names this node and the line that defined it."""
        name = _name_of(self)
        label = name if self.op_type in name else f"{self.op_type} {name!r}"
        return kind(f"{label}: {problem}\n  {self.origin}")

    @contextmanager
    def deriving(self, part: str | None = None) -> Iterator[None]:
        """Nodes made inside point to this node's line, and take its device."""
        origin = self.origin.derived_from(self)._replace(part=part or self.origin.part)
        with with_origin(origin), context(self.ctx):
            yield

    def __repr__(self) -> str:
        return self.name

    def _repr_html_(self) -> str:
        facts = {
            "name": _name_of(self),
            "op": self.op_type,
            "shape": "?" if self.static_shape is None else self.static_shape,
            "dtype": self.dtype if self.dtypes else "",
            "inputs": ", ".join(map(_name_of, self.inputs)),
            "origin": self.origin,
        }
        cell = '<tr><th>{}</th><td style="text-align: left">{}</td></tr>'
        rows = (cell.format(key, html.escape(str(fact))) for key, fact in facts.items())
        return f"<table>{''.join(rows)}</table>"

    def __bool__(self) -> bool:
        if (truth := self.__dict__.get("truth")) is not None:  # of `==` or `!=`
            return bool(truth)
        raise self.error(GraphTypeError, "a node has no truth value; run it, or use where_op")

    # NumPy's methods.

    def sum(self, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Op:
        """The sum over one axis, several, or all. With `keepdims` they stay, with size 1."""
        return builders["sum"](self, axis, keepdims)

    def mean(self, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Op:
        """The mean, with the arguments of `sum`."""
        return builders["mean"](self, axis, keepdims)

    def max(self, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Op:
        """The largest value, with the arguments of `sum`. Ties share the gradient equally."""
        return builders["max"](self, axis, keepdims)

    def min(self, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Op:
        """The smallest value, with the arguments of `sum`. Ties share the gradient equally."""
        return builders["min"](self, axis, keepdims)

    def argmax(self, axis: int | None = None) -> Op:
        """The int64 position of the first largest value along an axis, or in the flat array."""
        return builders["argmax"](self, axis)

    def cumsum(self, axis: int | None = None) -> Op:
        """The running sums along an axis, or of the flat array."""
        return builders["cumsum"](self, axis)

    def reshape(self, *shape: int | Sequence[int]) -> Op:
        """The same values in another shape, given as sizes or as one tuple. One size may be -1."""
        return builders["reshape"](self, *shape)

    def transpose(self, *axes: int | Sequence[int] | None) -> Op:
        """The axes in this order, given one by one or as one tuple; by default, reversed."""
        return builders["transpose"](self, *axes)

    @_replaceable
    def T(self) -> Op:
        """The axes reversed."""
        return builders["transpose"](self)

    def astype(self, dtype: Any) -> Op:
        """The values converted to a NumPy type, or to "bfloat16"."""
        return builders["cast"](self, dtype)

    def __getitem__(self, key: Any) -> Op:
        return builders["index"](self, key)

    # Python would otherwise iterate by indexing, which never ends on an axis of unknown size.
    __iter__ = None

    # Operators.

    __add__, __radd__ = _operator("+"), _reflected("+")
    __sub__, __rsub__ = _operator("-"), _reflected("-")
    __mul__, __rmul__ = _operator("*"), _reflected("*")
    __truediv__, __rtruediv__ = _operator("/"), _reflected("/")
    __floordiv__, __rfloordiv__ = _operator("//"), _reflected("//")
    __mod__, __rmod__ = _operator("%"), _reflected("%")
    __matmul__, __rmatmul__ = _operator("@"), _reflected("@")
    __pow__, __rpow__ = _operator("**"), _reflected("**")
    __lshift__, __rlshift__ = _operator("<<"), _reflected("<<")
    __rshift__, __rrshift__ = _operator(">>"), _reflected(">>")
    __lt__, __gt__ = _operator("<"), _reflected("<")
    __le__, __ge__ = _operator("<="), _reflected("<=")
    __and__ = __rand__ = _operator("&")
    __or__ = __ror__ = _operator("|")
    __xor__ = __rxor__ = _operator("^")

    def __neg__(self) -> Op:
        return builders["negative"](self)

    def __abs__(self) -> Op:
        return builders["abs"](self)

    def __invert__(self) -> Op:
        return builders["~"](self)

    def __eq__(self, other: object) -> Op:  # type: ignore[override]
        return _compare("==", self, other)

    def __ne__(self, other: object) -> Op:  # type: ignore[override]
        return _compare("!=", self, other)


class _Comparison(Op):
    """The result of `==` or `!=`. It turns into the mask's node when it is first used as one.

    So `node in nodes`, which only takes its truth value, checks no shape and builds no node.
    """

    pending: tuple[str, Op, object, Origin, Context | None]

    def __init__(self, symbol: str, left: Op, right: object) -> None:
        place = current_origin(), get_current_context()
        object.__setattr__(self, "pending", (symbol, left, right, *place))

    def __bool__(self) -> bool:
        symbol, left, right, *_ = self.pending
        return (left is right) == (symbol == "==")

    def __getattribute__(self, name: str) -> Any:
        if name not in ("pending", "build", "__class__"):
            self.build()
        return object.__getattribute__(self, name)

    def build(self) -> None:
        symbol, left, right, origin, ctx = self.pending
        with with_origin(origin), context(ctx):
            node = builders[symbol](left, right)
        object.__setattr__(self, "__dict__", {**node.__dict__, "truth": bool(self)})
        object.__setattr__(self, "__class__", type(node))


def _compare(symbol: str, node: Op, other: object) -> Op:
    is_operand = isinstance(other, Op | numbers.Real | list | tuple) or hasattr(other, "__array__")
    return _Comparison(symbol, node, other) if is_operand else cast(Op, NotImplemented)


def rewired(node: Op, stand_ins: Mapping[Op, Op], **attributes: Any) -> Op:
    """A new node with this one's name and line, which reads stand-ins where there are any."""
    other = copy.copy(node)
    state = other.__dict__
    for key, value in node.__dict__.items():
        if isinstance(getattr(type(node), key, None), functools.cached_property):
            del state[key]
        elif isinstance(value, Op):  # a user's op may keep its inputs under names of its own
            state[key] = stand_ins.get(value, value)
    inputs = tuple(stand_ins.get(source, source) for source in node.inputs)
    state.update(attributes, id=next(_ids), inputs=inputs)
    return other
