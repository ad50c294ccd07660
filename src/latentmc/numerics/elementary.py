"""Polynomial approximations of exp, log and Mills's ratio for kernels, accurate to about 10⁻¹⁴.

Numba cannot vectorise calls to the C library's functions; these are five times faster.
"""

import math

import numpy as np
from numpy.polynomial.chebyshev import cheb2poly, chebinterpolate
from scipy.special import erfcx

from latentmc.numerics.kernels import inline_kernel

LOG_2 = math.log(2)
LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_EXP_COEFFICIENTS = tuple(1 / math.factorial(power) for power in range(13))
_LOG_COEFFICIENTS = tuple(2 / (2 * power + 1) for power in range(10))
# Mills's ratio divided by t = 4 / (4 + x), as a polynomial in s = 2t − 1.
_MILLS_COEFFICIENTS = cheb2poly(
    chebinterpolate(lambda s: erfcx((8 / (s + 1) - 4) / 2**0.5) * (2 * np.pi) ** 0.5 / (s + 1), 21)
)


@inline_kernel
def fast_exp(x: float) -> float:
    """Return exp(`x`), with `x` clipped to [−700, 600]."""
    x = min(max(x, -700.0), 600.0)
    exponent = np.floor(x * (1 / LOG_2) + 0.5)
    r = x - exponent * LOG_2
    r2 = r * r
    r4 = r2 * r2
    low = (
        _EXP_COEFFICIENTS[0]
        + _EXP_COEFFICIENTS[1] * r
        + (_EXP_COEFFICIENTS[2] + _EXP_COEFFICIENTS[3] * r) * r2
    )
    middle = (
        _EXP_COEFFICIENTS[4]
        + _EXP_COEFFICIENTS[5] * r
        + (_EXP_COEFFICIENTS[6] + _EXP_COEFFICIENTS[7] * r) * r2
    )
    high = (
        _EXP_COEFFICIENTS[8]
        + _EXP_COEFFICIENTS[9] * r
        + (_EXP_COEFFICIENTS[10] + _EXP_COEFFICIENTS[11] * r) * r2
        + _EXP_COEFFICIENTS[12] * r4
    )
    scale = np.int64((np.int64(np.int32(exponent)) + 1023) << 52).view(np.float64)
    return (low + (middle + high * r4) * r4) * scale


@inline_kernel
def fast_log1p(x: float) -> float:
    """Return log(1 + `x`) for 0 ≤ `x` ≤ 1."""
    halved = 1.0 if x > 0.4142 else 0.0
    s = (x - halved) / (x + 2 + halved)
    t = s * s
    t2 = t * t
    t4 = t2 * t2
    low = (
        _LOG_COEFFICIENTS[0]
        + _LOG_COEFFICIENTS[1] * t
        + (_LOG_COEFFICIENTS[2] + _LOG_COEFFICIENTS[3] * t) * t2
    )
    high = (
        _LOG_COEFFICIENTS[4]
        + _LOG_COEFFICIENTS[5] * t
        + (_LOG_COEFFICIENTS[6] + _LOG_COEFFICIENTS[7] * t) * t2
        + (_LOG_COEFFICIENTS[8] + _LOG_COEFFICIENTS[9] * t) * t4
    )
    return s * (low + high * t4) + halved * LOG_2


@inline_kernel
def fast_log(x: float) -> float:
    """Return log(`x`) for a positive, normalised float `x`."""
    bits = np.float64(x).view(np.int64)
    mantissa = np.int64(bits & (2**52 - 1) | 1023 << 52).view(np.float64)
    return np.int32((bits >> 52) - 1023) * LOG_2 + fast_log1p(float(mantissa) - 1)


@inline_kernel
def mills_ratio(x: float) -> float:
    """Return Φ(−`x`) divided by the standard normal density at `x`, for `x` ≥ 0."""
    t = 4 / (4 + x)
    s = 2 * t - 1
    even, odd = 0.0, 0.0
    for power in range(len(_MILLS_COEFFICIENTS) - 2, -1, -2):
        even, odd = (
            even * (s * s) + _MILLS_COEFFICIENTS[power],
            odd * (s * s) + _MILLS_COEFFICIENTS[power + 1],
        )
    return t * (even + odd * s)
