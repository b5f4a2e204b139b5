"""The debugging and testing tools, with values that live on a GPU."""

import numpy as np
import pytest

import hetu_bn as ht

IMAGES = np.random.default_rng(0).standard_normal((4, 3, 6, 6)).astype(np.float32)


def block():
    x = ht.placeholder_op("x")
    conv = ht.conv2d_op(x, ht.init.he_normal((4, 3, 3, 3)), padding=1)
    return x, ht.relu_op(ht.batch_normalization_op(conv, ht.init.ones((4,)), None))


def test_a_planted_nan_is_named(gpu):
    x, y = block()
    planted = ht.sqrt_op(y - 1)
    executor = ht.Executor([ht.tanh_op(planted)], ctx=ht.gpu(0), check_numerics=True)
    with pytest.raises(ht.NumericsError, match=f"(?s)^{planted.name}: .*from -1 to"):
        executor.run(feed_dict={x: IMAGES})


def test_profile_health_and_recomputing(gpu):
    x, y = block()
    executor, feeds = ht.Executor([y], ctx=ht.gpu(0), seed=0), {x: IMAGES * 5}
    assert "cudnn" in {step.backend for step in ht.debug.profile(executor, feed_dict=feeds).steps}
    assert not ht.debug.batch_norm_health(executor, feed_dict=feeds).healthy
    ht.debug.recompute_running_statistics(executor, feed_dicts=[feeds])
    assert ht.debug.batch_norm_health(executor, feed_dict=feeds).healthy


@pytest.mark.slow
def test_the_case_table_passes_and_finds_a_planted_kernel(gpu):
    assert ht.testing.check_backend(ctx=ht.gpu(0), cases=["conv", "tanh"]) == ["tanh", "conv"]

    def copy(inputs, outputs):
        outputs[0][...] = inputs[0]

    ht.extend.register_backend("mine", {"TanhOp": lambda *_: copy}, device="gpu")
    with pytest.raises(AssertionError, match="case tanh: TanhOp.*back end mine"):
        ht.testing.check_backend("mine", ctx=ht.gpu(0), cases=["tanh"])
