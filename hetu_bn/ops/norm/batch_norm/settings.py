"""What a batch norm and all of its derivatives share."""

from dataclasses import dataclass

from hetu_bn.core.errors import ShapeError
from hetu_bn.core.shapes import Shape, is_one
from hetu_bn.ops.norm.blocks import Blocks

# Channel axis and the rank that the name fixes.
FORMATS = {
    "NCHW": (1, None),
    "NHWC": (-1, None),
    "NC": (1, 2),
    "NCL": (1, 3),
    "NLC": (-1, 3),
    "NCDHW": (1, 5),
    "NDHWC": (-1, 5),
}
# Roles whose values have the input's shape; the others have one value per channel.
FULL_SIZE_ROLES = frozenset({"x", "mask", "y", "dy", "dx", "ddx"})
ARGUMENT_NAMES = {
    "scale": "bn_scale",
    "bias": "bn_bias",
    "mean": "running_mean",
    "var": "running_var",
    "dy": "out_gradient",
}


@dataclass(frozen=True)
class Settings:
    """The options of a batch norm that its derivatives need too."""

    data_format: str
    eps: float
    training: bool | None  # None follows the run, until the planner resolves it
    sync: bool = False
    virtual_batch_size: int | None = None

    @property
    def axis(self) -> int:
        """The channel axis: 1 or -1."""
        return FORMATS[self.data_format][0]

    @property
    def blocks(self) -> Blocks:
        """Which samples share their statistics in ghost batch norm."""
        assert self.virtual_batch_size
        return Blocks(self.axis, self.virtual_batch_size)

    def channels(self, x: Shape) -> int:
        """The number of channels, once the rank is found to suit the data format."""
        if not 2 <= len(x) <= 5:
            raise ShapeError(f"node_in must have rank 2 to 5, got rank {len(x)}, shape {x}")
        if FORMATS[self.data_format][1] not in (None, len(x)):
            rank = len(self.data_format)
            raise ShapeError(
                f"data_format {self.data_format} needs node_in of rank {rank}, got {x}"
            )
        return x[self.axis]

    def require_per_channel(self, role: str, shape: Shape, x: Shape) -> None:
        """Accepts (C,), or any form that broadcasts along the channel axis alone."""
        axis = self.axis % len(x)
        form = tuple(size if i == axis else 1 for i, size in enumerate(x))
        omitted = len(x) - len(shape)
        broadcasts = omitted >= 0 and all(map(is_one, form[:omitted])) and shape == form[omitted:]
        if shape != (x[axis],) and not broadcasts:
            raise ShapeError(
                f"{ARGUMENT_NAMES.get(role, role)} must have shape {(x[axis],)} or {form} for "
                f"{self.data_format} input {x}, got {shape}"
            )
