"""No kernel computes with what it finds in its scratch: that is slow if it reads as subnormal."""

import ctypes
import ctypes.util

import numpy as np
import pytest
from support import run, slots

import hetu_bn as ht
from hetu_bn.runtime.bound_plan import BoundPlan

LIBM = ctypes.CDLL(ctypes.util.find_library("m"))
FE_INVALID = 1
SIGNALLING_NAN = np.array([0x7F800001], np.uint32).view(np.uint8)


@pytest.mark.parametrize(
    ("shape", "weight", "implementation"),
    [
        ((4, 17, 20, 20), (21, 17, 3, 3), "winograd"),
        ((4, 20, 20, 20), (9, 20, 3, 3), "winograd"),
        ((4, 17, 300), (21, 17, 5), "winograd"),
        ((4, 12, 9, 9), (12, 12, 3, 3), "direct"),
        ((4, 5, 9, 9), (3, 5, 1, 1), "direct"),
        ((4, 60, 9, 9), (410, 60, 1, 1), "direct"),
        ((4, 13, 9, 9), (13, 1, 3, 3), "depthwise"),
    ],
)
def test_a_layer_whose_channels_leave_spare_lanes(shape, weight, implementation, monkeypatch):
    bind, signalled = BoundPlan._bind, {}

    def bind_with_a_trap(program, step):
        call = bind(program, step)

        def trapped():
            program.array(step.scratch)[:] = np.resize(SIGNALLING_NAN, step.scratch.nbytes)
            LIBM.feclearexcept(FE_INVALID)
            call()
            signalled[step] = LIBM.fetestexcept(FE_INVALID)

        return trapped if step.scratch and step.backend == "numba" else call

    monkeypatch.setattr(BoundPlan, "_bind", bind_with_a_trap)
    rng = np.random.default_rng(0)
    (x, w), feeds = slots(*(rng.standard_normal(each, np.float32) for each in (shape, weight)))
    y = ht.conv_op(x, w, padding="same", groups=shape[1] // weight[1])
    y = ht.batch_normalization_op(y, None, None, training=True)
    run(ht.gradients((y * y * y).mean(), [x, w]), feeds, num_threads=1)  # flags are per thread
    assert [s.implementation for s in signalled if "Conv" in s.op_type] == [implementation] * 3
    assert [step.op_type for step, flag in signalled.items() if flag] == []
