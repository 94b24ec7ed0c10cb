"""Device functions for a chunk of the Chebyshev, Legendre and Fourier bases, by recurrence."""

# Triton builds a list of tiles by growing a tuple.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from kan_kernels.backends.triton import form
from kan_kernels.backends.triton.blocks import exponential, reciprocal, tanh

CHUNK = tl.constexpr(form.CHUNK)


@triton.jit
def polynomials(x: tl.tensor, chunk: int, FORM: tl.constexpr) -> tl.tuple:
    """Polynomials of tanh(x). The recurrence runs on Taylor series in x, cut after the order."""
    ORDER: tl.constexpr = FORM.order
    u = _tanh_series(x, ORDER)
    current = (1 + 0 * x,)
    for _ in tl.static_range(ORDER):
        current = current + (0 * x,)
    previous = u  # T[-1] is T[1], and P[-1] gets no weight
    if not FORM.single:
        for skipped in tl.range(chunk, num_stages=1):
            for j in tl.static_range(CHUNK):
                following = _next_polynomial(u, current, previous, skipped * CHUNK + j, FORM)
                previous, current = current, following
    values = ()
    for j in tl.static_range(CHUNK):
        value = current[ORDER]
        for n in tl.static_range(2, ORDER + 1):
            value *= n
        values = values + (value,)
        following = _next_polynomial(u, current, previous, chunk * CHUNK + j, FORM)
        previous, current = current, following
    return values


@triton.jit
def _tanh_series(x: tl.tensor, ORDER: tl.constexpr) -> tl.tuple:
    """The Taylor coefficients of tanh about x, from `u' = 1 - u²`."""
    u = (tanh(x) + 0 * x,)
    if ORDER > 0:  # this form does not cancel in the tails
        small = exponential(tl.abs(x), -2)
        inverse = reciprocal(1 + small)
        u = u + (4 * small * inverse * inverse,)
    for n in tl.static_range(1, ORDER):
        u = u + (_product_term(u, u, n) / (-1 - n),)
    return u


@triton.jit
def _next_polynomial(
    u: tl.tuple, current: tl.tuple, previous: tl.tuple, degree: int, FORM: tl.constexpr
) -> tl.tuple:
    """The series of the polynomial that follows `current`, whose degree is given."""
    following = ()
    for n in tl.static_range(len(u)):
        product = _product_term(u, current, n)
        if FORM.legendre:
            k = tl.cast(degree, product.dtype)
            following = following + (product + k / (k + 1) * (product - previous[n]),)
        else:
            following = following + (2 * product - previous[n],)
    return following


@triton.jit
def _product_term(left: tl.tuple, right: tl.tuple, N: tl.constexpr) -> tl.tensor:
    """Coefficient N of the product of two series."""
    term = left[0] * right[N]
    for n in tl.static_range(1, N + 1):
        term += left[n] * right[N - n]
    return term


@triton.jit
def harmonics(x: tl.tensor, chunk: int, FORM: tl.constexpr) -> tl.tuple:
    """cos(kx) and sin(kx) in turn, as powers of exp(ix): k · x itself would lose the phase."""
    FIRST: tl.constexpr = 0 if FORM.shift else 1  # the frequency in the first chunk's column 0
    step = (tl.cos(x), tl.sin(x))
    wave = step if FIRST else (1 + 0 * x, 0 * x)
    leap = _rotate(step, step)
    for bit in tl.static_range(tl.constexpr(FORM.chunk_bits)):
        leap = _rotate(leap, leap)
        later, is_set = _rotate(wave, leap), (chunk >> bit) % 2 == 1
        wave = (tl.where(is_set, later[0], wave[0]), tl.where(is_set, later[1], wave[1]))
    values = ()
    for j in tl.static_range(CHUNK // 2):
        frequency = tl.cast(chunk * (CHUNK // 2) + j + FIRST, x.dtype)
        cosine, sine = wave
        for _ in tl.static_range(tl.constexpr(FORM.order)):
            cosine, sine = -frequency * sine, frequency * cosine
        values = values + (cosine, sine)
        wave = _rotate(wave, step)
    return values


@triton.jit
def _rotate(wave: tl.tuple, by: tl.tuple) -> tl.tuple:
    return wave[0] * by[0] - wave[1] * by[1], wave[0] * by[1] + wave[1] * by[0]
