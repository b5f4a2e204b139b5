"""Winograd's F(4, 3) in one dimension, from interpolation at 0, +-A, +-B and infinity."""

from hetu_bn.kernels.ir import Expr, fma

# These lose about half as much to rounding as the textbook's 1 and 2.
A, B = 0.625, 1.5
A2, B2 = A * A, B * B
AT_ZERO, AT_A, AT_B = 1 / (A2 * B2), 1 / (2 * A2 * (A2 - B2)), 1 / (2 * B2 * (B2 - A2))


def from_input(d0: Expr, d1: Expr, d2: Expr, d3: Expr, d4: Expr, d5: Expr) -> tuple[Expr, ...]:
    even_a, odd_a = fma(d2, -B2, d4), fma(d1, -B2, d3)
    even_b, odd_b = fma(d2, -A2, d4), fma(d1, -A2, d3)
    return (
        fma(d0, A2 * B2, fma(d2, -A2 - B2, d4)),
        fma(odd_a, A, even_a),
        fma(odd_a, -A, even_a),
        fma(odd_b, B, even_b),
        fma(odd_b, -B, even_b),
        fma(d1, A2 * B2, fma(d3, -A2 - B2, d5)),
    )


def to_output(*m: Expr) -> tuple[Expr, ...]:
    sum_a, gap_a, sum_b, gap_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return (
        m[0] + sum_a + sum_b,
        fma(gap_a, A, gap_b * B),
        fma(sum_a, A2, sum_b * B2),
        fma(gap_a, A2 * A, fma(gap_b, B2 * B, m[5])),
    )


def from_output(y0: Expr, y1: Expr, y2: Expr, y3: Expr) -> tuple[Expr, ...]:
    """The transpose of `to_output`."""
    even_a, odd_a, even_b, odd_b = (
        fma(y2, A2, y0),
        fma(y3, A2, y1),
        fma(y2, B2, y0),
        fma(y3, B2, y1),
    )
    at_a, at_minus_a = fma(odd_a, A, even_a), fma(odd_a, -A, even_a)
    return y0, at_a, at_minus_a, fma(odd_b, B, even_b), fma(odd_b, -B, even_b), y3


def from_filter(g0: Expr, g1: Expr, g2: Expr) -> tuple[Expr, ...]:
    even_a, even_b = fma(g2, A2, g0) * AT_A, fma(g2, B2, g0) * AT_B
    at_a, at_minus_a = fma(g1, A * AT_A, even_a), fma(g1, -A * AT_A, even_a)
    return g0 * AT_ZERO, at_a, at_minus_a, fma(g1, B * AT_B, even_b), fma(g1, -B * AT_B, even_b), g2


def to_filter(*m: Expr) -> tuple[Expr, ...]:
    """The transpose of `from_filter`."""
    sum_a, sum_b = (m[1] + m[2]) * AT_A, (m[3] + m[4]) * AT_B
    return (
        fma(m[0], AT_ZERO, sum_a + sum_b),
        fma(m[1] - m[2], A * AT_A, (m[3] - m[4]) * (B * AT_B)),
        fma(sum_a, A2, fma(sum_b, B2, m[5])),
    )
