"""The errors and warnings that hetu_bn raises."""


class HetuError(Exception):
    """The base of every error that hetu_bn raises on purpose."""


class GraphError(HetuError, ValueError):
    """A node was given an argument that it cannot work with."""


class GraphTypeError(GraphError, TypeError):
    """A node was given an argument of the wrong type."""


class ShapeError(GraphError):
    """Shapes or ranks do not fit together."""

    def __str__(self) -> str:
        text = super().__str__()
        hint = "ht.debug.summary(nodes, feed_shapes) shows the shapes up to here"
        # Only an error that quotes a defining line is about a node of a graph.
        return f"{text}\n  {hint}" if "defined at " in text and hint not in text else text


class FeedError(HetuError, ValueError):
    """A feed or a batch is missing, is not an array of numbers, or does not fit its type."""


class LabelError(HetuError, ValueError):
    """A class, an index or an integer exponent is out of range."""


class NumericsError(HetuError, FloatingPointError):
    """`check_numerics=True` met NaN or infinity."""


class StateError(HetuError, ValueError):
    """Values to be loaded do not match the executor's variables."""


class CheckpointError(StateError):
    """A file is not a checkpoint, is damaged, or comes from a newer release."""


class DataError(HetuError, ValueError):
    """A data file is damaged, too large, or holds something other than what was expected."""


class DownloadError(HetuError, OSError):
    """A data file is missing and could not be downloaded."""


class UnsupportedError(HetuError, NotImplementedError):
    """A feature of Hetu, or a part of a PyTorch module, that hetu_bn lacks."""


class OnnxError(HetuError, ValueError):
    """A graph cannot be written as ONNX, or an ONNX model cannot be read."""


class BackendError(HetuError, RuntimeError):
    """A back end cannot be loaded, or one of its kernels failed."""


class DeviceError(HetuError, RuntimeError):
    """A device does not exist or cannot be used."""


class DistributedError(HetuError, RuntimeError):
    """A data-parallel job cannot start, or its ranks have gone different ways."""


class OutOfMemoryError(HetuError, MemoryError):
    """A plan or a variable does not fit in the device's memory."""


class BackendWarning(RuntimeWarning):
    """A fast back end is missing or has declined heavy work, so a slower one runs."""


class BatchNormWarning(RuntimeWarning):
    """A batch norm left part of its work undone, and says why."""


class UnsupportedNameError(UnsupportedError, AttributeError):
    """Also an AttributeError, so that `hasattr` answers False."""
