"""Moving values between a table and rows of it, which each device has a hand-written kernel for.

Both arrays are dense: the table is (outer, size, inner), and the rows are (outer, picks, inner).
Positions are int64, from 0 to size - 1, and no kernel checks them.
"""

from typing import Literal, NamedTuple

from hetu_bn.kernels.ir import size_of

# "take" reads the table into the rows. "put" writes the rows into the table. "add" clears the
# table and adds the rows to it, in their order, so that the sums are the same in every run.
Action = Literal["take", "put", "add"]


class Move(NamedTuple):
    """What a kernel is compiled for."""

    action: Action
    dtype: str
    taps: int = 0  # if not 0, positions and weights are (picks, taps)
    per_element: bool = False  # whether positions have the shape of the rows, rather than (picks,)

    @property
    def element(self) -> str:
        """The type to move. Copies of all types of one size share a kernel."""
        copies = self.action != "add" and not self.taps
        return f"uint{8 * size_of(self.dtype)}" if copies else self.dtype


class Extents(NamedTuple):
    """What a kernel is told when it runs."""

    outer: int
    size: int
    picks: int
    inner: int
