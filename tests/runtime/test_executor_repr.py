"""An executor shows its lists and its settings."""

import hetu_bn as ht


def test_repr():
    x, many = ht.placeholder_op("x"), [ht.Variable(name, 0.0) for name in "abcdefgh"]
    executor = ht.Executor({"one": [x], "many": many}, seed=3, backends=["numpy"], num_threads=1)
    assert repr(executor).splitlines() == [
        "Executor(",
        "  {'one': [x], 'many': [a, b, c, d, e, f, ...]},",
        f"  ctx={ht.cpu()!r},",
        "  seed=3,",
        "  comm_mode=None,",
        "  backends=['numpy'],",
        "  optimize=True,",
        "  num_threads=1,",
        "  check_numerics=False,",
        "  allow_tf32=False,",
        ")",
    ]
