"""A oneDNN primitive: made once, then pointed at arrays."""

import ctypes
import functools
from collections.abc import Sequence

from cpu_links.calls import Array, Call, address
from cpu_links.onednn.library import Algorithm, Arg, ExecArg, Handle, Query, engine, load
from cpu_links.onednn.memory import Desc

_USER_SCRATCHPAD = 1
_IN_ORDER_STREAM = 1


def attributes(accumulate: bool = False, slope: float | None = None) -> Handle:
    """Post-ops: add to what the output already holds, then a ReLU with this slope below zero."""
    library = load()
    result = Handle("primitive_attr", "primitive_attr_create")
    # The library's own scratchpad belongs to the thread that made the primitive.
    library.dnnl_primitive_attr_set_scratchpad_mode(result, _USER_SCRATCHPAD)
    post_ops = Handle("post_ops", "post_ops_create")
    if accumulate:
        library.dnnl_post_ops_append_sum(post_ops, 1.0, 0, 0)
    if slope:
        library.dnnl_post_ops_append_eltwise(post_ops, Algorithm.ELTWISE_RELU, slope, 0.0)
    elif slope is not None:
        # oneDNN's plain ReLU turns NaN into 0. ELU with alpha 0 keeps it, but gives -0 below zero.
        # Adding 0 makes that +0, which ABS does not do in the kernels that use a matrix product.
        library.dnnl_post_ops_append_eltwise(post_ops, Algorithm.ELTWISE_ELU, 0.0, 0.0)
        library.dnnl_post_ops_append_eltwise(post_ops, Algorithm.ELTWISE_LINEAR, 1.0, 0.0)
    library.dnnl_primitive_attr_set_post_ops(result, post_ops)
    return result


def describe(kind: str, *args: object, attrs: Handle | None = None) -> Handle:
    """A primitive descriptor. Raises Unimplemented where oneDNN has no kernel."""
    maker = f"{kind}_primitive_desc_create"
    return Handle("primitive_desc", maker, engine(), *args, attrs or attributes())


def implementation_of(descriptor: Handle) -> str:
    name = ctypes.c_char_p()
    load().dnnl_primitive_desc_query(descriptor, Query.IMPL_INFO_STR, 0, ctypes.byref(name))
    return (name.value or b"").decode()


class Primitive:
    """`args` names the arrays that `bind` takes, in order."""

    def __init__(self, descriptor: Handle, args: Sequence[Arg]) -> None:
        self.descriptor = descriptor
        self.implementation = implementation_of(descriptor)
        self.scratch_bytes = self.desc(Arg.SCRATCHPAD).nbytes
        self.args = [*args, Arg.SCRATCHPAD] if self.scratch_bytes else list(args)
        descs = [self.desc(arg) for arg in self.args]
        self._sizes = [desc.nbytes for desc in descs]
        self._memories = [Handle("memory", "memory_create", desc, engine(), None) for desc in descs]

    def desc(self, arg: Arg) -> Desc:
        """The format in which the primitive reads or writes this argument."""
        found = load().dnnl_primitive_desc_query_md(self.descriptor, Query.EXEC_ARG_MD, arg)
        return Desc("clone", found)

    @functools.cached_property
    def _execute(self) -> "functools.partial[int]":
        # Made on first use: this generates code, and a planner asks about more than it runs.
        primitive = Handle("primitive", "primitive_create", self.descriptor)
        stream = Handle("stream", "stream_create", engine(), _IN_ORDER_STREAM)
        pairs = zip(self.args, self._memories, strict=True)
        table = (ExecArg * len(self.args))(*(ExecArg(arg, m._as_parameter_) for arg, m in pairs))
        call = functools.partial(
            load().dnnl_primitive_execute, primitive, stream, len(table), table
        )
        call.__dict__["memories"] = self._memories
        return call

    def bind(self, arrays: Sequence[Array], scratch: Array | None = None) -> Call:
        """Point the primitive at these arrays, which the caller keeps alive.

        A primitive has one binding at a time: this also redirects the calls it gave before.
        """
        if self.scratch_bytes:
            if scratch is None:
                raise ValueError(f"{self.implementation} needs {self.scratch_bytes} scratch bytes")
            arrays = [*arrays, scratch]
        point = load().dnnl_memory_set_data_handle
        for array, size, memory in zip(arrays, self._sizes, self._memories, strict=True):
            if array.nbytes < size:
                raise ValueError(f"{self.implementation} needs {size} bytes, got {array.nbytes}")
            point(memory, address(array))
        return self._execute
