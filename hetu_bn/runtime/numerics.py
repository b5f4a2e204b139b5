"""The observer behind `check_numerics=True`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hetu_bn.devices import Call
from hetu_bn.errors import NumericsError
from hetu_bn.ir import Step


def guard(step: Step, inputs: Sequence[Any], outputs: Sequence[Any], call: Call) -> None:
    call()
    if not all(out is None or np.isfinite(out).all() for out in outputs):
        raise step.op.error(NumericsError, "its output holds NaN or infinity")
