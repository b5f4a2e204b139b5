"""A result computes, compares and rounds as NumPy's arrays do."""

import operator

import numpy as np
import pytest

import hetu_bn as ht

BINARY = "add sub mul truediv floordiv mod pow matmul lt le eq ne gt ge and_ or_ xor lshift"


def result(value, dtype=np.float32, **options):
    node = ht.Variable("value", value, dtype=dtype)
    return ht.Executor([node], backends=["numpy"]).run(**options)[0]


@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_operators_give_numpys_values_and_types(dtype):
    array = np.array([[1, 2], [3, 5]], dtype)
    ours = result(array, dtype)
    for name in BINARY.split()[: 14 if dtype == "f4" else None]:
        function = getattr(operator, name)
        for other in [array.T, result(array.T, dtype), *([] if name == "matmul" else [2])]:
            plain = other.asnumpy() if isinstance(other, ht.NDArray) else other
            np.testing.assert_array_equal(
                function(ours, other), function(array, plain), strict=True
            )
            np.testing.assert_array_equal(
                function(other, ours), function(plain, array), strict=True
            )
    assert abs(-ours).tolist() == array.tolist()
    assert (np.sum(ours), np.mean(ours), np.max(ours, where=ours < 5, initial=0)) == (11, 2.75, 3)


@pytest.mark.parametrize("as_numpy", [False, True])
@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_a_loss_serves_as_a_number(shape, as_numpy):
    low, high = (
        result(np.full(shape, value), convert_to_numpy_ret_vals=as_numpy) for value in (0.126, 1.6)
    )
    assert (round(low, 2), round(high), type(round(high))) == (0.13, 2, int)
    assert f"{sum([low, high]) / 2:.3f}" == "0.863" and float(high * 0) == 0
    assert min(high, low) is low and low < 1 and low == pytest.approx(0.126)


def test_truth_and_rounding_of_arrays():
    assert not result([0.0]) and result(2.0)
    several = result([0.26, 1.5])
    with pytest.raises(ValueError, match="ambiguous"):
        bool(several)
    for rounded in round(several, 1), several.round(1), np.round(several, 1):
        np.testing.assert_array_equal(rounded, np.float32([0.3, 1.5]), strict=True)
    assert {several: 1}[several] == 1


def test_in_place_operators_write_the_result_and_not_the_variable():
    executor = ht.Executor([ht.Variable("w", np.ones(10_000))], backends=["numpy"])
    total = first = executor.run()[0]
    total += executor.run()[0]
    np.add.at(total, [0, 0], 1)
    assert total is first and first[:2].tolist() == [4, 2]
    assert executor.run()[0][0] == 1


def test_a_result_beside_a_node_is_a_constant():
    node = result([2.0]) * ht.Variable("w", [3.0])
    assert ht.Executor([node], backends=["numpy"]).run()[0].item() == 6
