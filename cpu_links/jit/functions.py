"""Functions that a CPU has no instruction for, in terms of those that it has.

All are free of branches, so they work on whole vectors, and right to a few units in the last place.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hetu_bn.kernels.ir import Expr, constant, fma, select, sqrt


class _Format(NamedTuple):
    word: str  # the unsigned integer of the same size
    fraction: int  # bits
    bias: int
    # How many terms of each series its precision takes.
    exp_terms: int
    log_terms: int
    erf_terms: int
    atan_terms: int
    # (1 + 2x) exp(x^2) erfc(x) is a polynomial in (x - pivot) / (x + pivot): a Chebyshev fit, from
    # 0 to where erfc underflows.
    pivot: float
    erfc: Sequence[float]


# fmt: off
_FORMATS = {
    "float32": _Format("uint32", 23, 127, 6, 4, 8, 8, 2.0, (
        1.27697839, -0.0927639169, -0.166031297, 0.164053647, -0.0542057217, -0.00804796596,
        0.00863949147, 0.0012824425, -0.00125137481, -0.000373059068, 2.16677893e-05,
    )),
    "float64": _Format("uint64", 52, 1023, 12, 10, 15, 19, 3.75, (
        1.2375126308378275, -0.1402405985855467, 0.0035854154854634396, 0.08227673849011337,
        -0.10880393014169336, 0.0923043211614956, -0.058693398590725296, 0.028362277400827144,
        -0.009746579548789899, 0.0017556260158339083, 0.00029371363655085193,
        -0.0002901549694589009, 5.1649028841359415e-05, 2.2387313512838182e-05,
        -1.1443262512802912e-05, -9.803704925289925e-07, 1.7484869076103767e-06,
        -4.77698299208642e-08, -2.52849205577804e-07, 1.5617908096635943e-08,
        3.2853865855032794e-08, -7.283552016892571e-10, -2.360522062505669e-09,
    )),
}
# fmt: on
# log 2 in two parts. The first is so short that its product with an exponent is exact.
_LN2 = {
    "float32": (0.693359375, -2.1219444005469057e-4),
    "float64": (0.6931471803691238, 1.9082149292705877e-10),
}
# pi / 4 in the same way, for its products with 0 to 4.
_QUARTER_PI = {
    "float32": (0.78515625, 2.4191339744830962e-4),
    "float64": (0.7853981633670628, 3.038550253253096e-11),
}
_HUGE = 2.0**60  # adding 1 to it changes nothing, and its square is a float32


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = constant(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        result = fma(result, x, coefficient)
    return result


def _clamp(x: Expr, low: float, high: float) -> Expr:
    """NaN stays."""
    x = select(x < low, low, x)
    return select(x > high, high, x)


def _with_sign_of(x: Expr, magnitude: Expr) -> Expr:
    return Expr("copysign", x.dtype, (magnitude, x))


def _split_exp(x: Expr) -> tuple[Expr, Expr, Expr]:
    """The whole number n, as an integer and as a float, and the small p: exp(x) = 2^n (1 + p)."""
    form, (high, low) = _FORMATS[x.dtype], _LN2[x.dtype]
    rounder = constant(1.5 * 2**form.fraction, x.dtype)  # adding it leaves no fraction
    shifted = fma(x, 1 / math.log(2), rounder)
    n = shifted - rounder
    r = fma(n, -low, fma(n, -high, x))
    series = _polynomial(r, [1 / math.factorial(k + 2) for k in range(form.exp_terms)])
    return shifted.bitcast(form.word) - rounder.bitcast(form.word), n, fma(r * r, series, r)


def _power_of_two(biased: Expr, dtype: str) -> Expr:
    return (biased << _FORMATS[dtype].fraction).bitcast(dtype)


def exp(x: Expr, has_ldexp: bool = False) -> Expr:
    form = _FORMATS[x.dtype]
    reach = math.log(2) * (form.bias + form.fraction + 2)
    n, power, p = _split_exp(_clamp(x, -reach, reach))
    if has_ldexp:  # the same result
        return Expr("ldexp", x.dtype, (p + 1, power))
    # In two factors, so that results near either end of the range round as they should.
    both = n + 2 * form.bias
    one, other = _power_of_two(both >> 1, x.dtype), _power_of_two(both - (both >> 1), x.dtype)
    return fma(p, one, one) * other


def expm1(x: Expr) -> Expr:
    form = _FORMATS[x.dtype]
    n, _, p = _split_exp(_clamp(x, -40, math.log(2) * (form.bias + 1.25)))
    half = _power_of_two(n + (form.bias - 1), x.dtype)  # 2^n itself could overflow
    return select(abs(x) < 2.0**-form.fraction / 4, x, fma(p, half, half - 0.5) * 2)


def log(x: Expr) -> Expr:
    form, (high, low) = _FORMATS[x.dtype], _LN2[x.dtype]
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = select(subnormal, x * 2.0**form.fraction, x).bitcast(form.word)
    # x = 2^n (1 + f), with 1 + f between the square roots of 1/2 and of 2.
    root, one = (constant(v, x.dtype).bitcast(form.word) for v in (math.sqrt(0.5), 1))
    biased = (bits - root + one) >> form.fraction
    f = (bits - (biased << form.fraction) + one).bitcast(x.dtype) - 1
    bias = select(subnormal, form.bias + form.fraction, constant(form.bias, x.dtype))
    n = biased.astype("int32").astype(x.dtype) - bias
    # log(1 + f) = 2 atanh(s), and 2 s = f - s f.
    s = f / (f + 2)
    series = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(form.log_terms)])
    result = fma(n, high, fma(s, series - f, n * low) + f)
    special = select(x.eq(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), result, special)


def log1p(x: Expr) -> Expr:
    rounded = x + 1
    lost = select((rounded > 0) & (x < _HUGE), (x - (rounded - 1)) / rounded, 0)
    return select(rounded.eq(1), x, log(rounded) + lost)


def tanh(x: Expr) -> Expr:
    grown = expm1(_clamp(abs(x), 0, 20) * 2)
    return _with_sign_of(x, grown / (grown + 2))


def _erfc_of_magnitude(x: Expr) -> Expr:
    form, x = _FORMATS[x.dtype], _clamp(abs(x), 0, 30)
    # exp would magnify the rounding of x^2. Halves of x multiply exactly, and so recover it.
    cut = form.fraction // 2 + 1
    high = (x.bitcast(form.word) >> cut << cut).bitcast(x.dtype)
    square = x * x
    lost = fma(x - high, x + high, high * high - square)
    scaled = _polynomial((x - form.pivot) / (x + form.pivot), form.erfc) / fma(x, 2, 1)
    return fma(-lost, scaled, scaled) * exp(-square)


def erfc(x: Expr) -> Expr:
    tail = _erfc_of_magnitude(x)
    return select(x.eq(0), 1, select(x < 0, 2 - tail, tail))


def erf(x: Expr) -> Expr:
    terms = range(_FORMATS[x.dtype].erf_terms)
    series = [2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in terms]
    far = _with_sign_of(x, 1 - _erfc_of_magnitude(x))
    return select(abs(x) < 0.625, x * _polynomial(x * x, series), far)


def atan2(y: Expr, x: Expr) -> Expr:
    """A whole number of eighths of a turn, plus or minus an angle within half of one."""
    form, (high, low) = _FORMATS[x.dtype], _QUARTER_PI[x.dtype]
    steep, behind = abs(y) > abs(x), _with_sign_of(x, constant(1, x.dtype)) < 0
    small, large = select(steep, abs(x), abs(y)), select(steep, abs(y), abs(x))
    ratio = select(small.eq(large), large.ne(0).astype(x.dtype), small / large)  # 0/0 and inf/inf
    diagonal = ratio > math.sqrt(2) - 1
    t = select(diagonal, (ratio - 1) / (ratio + 1), ratio)
    series = _polynomial(t * t, [(-1) ** (k + 1) / (2 * k + 3) for k in range(form.atan_terms)])
    eighths, rest = diagonal.astype(x.dtype), fma(t, t * t * series, t)
    eighths = select(steep, 2 - eighths, eighths)
    eighths, rest = select(behind, 4 - eighths, eighths), select(steep ^ behind, -rest, rest)
    return _with_sign_of(y, fma(eighths, high, fma(eighths, low, rest)))


def atan(x: Expr) -> Expr:
    return atan2(x, constant(1, x.dtype))


def asin(x: Expr) -> Expr:
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: Expr) -> Expr:
    return atan2(sqrt((1 - x) * (1 + x)), x)


def _log1p_or_doubled(x: Expr, excess: Expr) -> Expr:
    """log(1 + excess), which is log(2x) for an x so large that the excess may have overflowed."""
    huge = x > _HUGE
    return log1p(select(huge, x, excess)) + huge.astype(x.dtype) * math.log(2)


def asinh(x: Expr) -> Expr:
    size = abs(x)
    return _with_sign_of(x, _log1p_or_doubled(size, size + x * x / (1 + sqrt(fma(x, x, 1)))))


def acosh(x: Expr) -> Expr:
    return select(x < 1, math.nan, _log1p_or_doubled(x, x - 1 + sqrt((x - 1) * (x + 1))))


def atanh(x: Expr) -> Expr:
    return _with_sign_of(x, log1p(abs(x) * 2 / (1 - abs(x))) * 0.5)


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    function.__name__: function
    for function in (exp, expm1, log, log1p, tanh, erf, erfc)
    + (asin, acos, atan, atan2, asinh, acosh, atanh)
}


def widen(x: Expr) -> Expr:
    """From either half-precision type to float32."""
    bits = x.bitcast("uint16").astype("uint32")
    if x.dtype == "bfloat16":
        return (bits << 16).bitcast("float32")
    magnitude = (bits & 0x7FFF) << 13
    finite = (magnitude.bitcast("float32") * 2.0**112).bitcast("uint32")
    magnitude = select(magnitude < 0x7C00 << 13, finite, magnitude | 0x7F800000)
    return (magnitude | (bits & 0x8000) << 16).bitcast("float32")


def narrow(x: Expr, dtype: str) -> Expr:
    """From float32 to the nearest half-precision value, with ties going to the even one."""

    def rounded(bits: Expr, dropped: int) -> Expr:
        return (bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)) >> dropped

    if dtype == "bfloat16":
        bits = select(x.ne(x), 0x7FC0, rounded(x.bitcast("uint32"), 16))
    else:
        size = abs(x)
        normal = rounded(size.bitcast("uint32") - (112 << 23), 13)
        subnormal = (size + 0.5).bitcast("uint32") - 0x3F000000
        bits = select(size < 2.0**-14, subnormal, select(size < 65520, normal, 0x7C00))
        bits = select(x.ne(x), 0x7E00, bits) | x.bitcast("uint32") >> 16 & 0x8000
    return bits.astype("uint16").bitcast(dtype)
