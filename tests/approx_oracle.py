"""Approximate multipliers from their definitions, in NumPy's int64 and float64, and tables to test with."""

import functools
import itertools

import numpy as np

import jaxdsp


def truncated_products(a, b, frac_bits, trunc_bits):
    """Every kept partial product, summed exactly and rounded once. float64, for normal or zero operands."""
    (a_fraction, a_exponent), (b_fraction, b_exponent) = (np.frexp(np.asarray(x, np.float64)) for x in (a, b))
    a_bits, b_bits = (np.abs(f * 2.0**frac_bits).astype(np.uint64) for f in (a_fraction, b_fraction))
    kept = np.uint64(2**64 - 2**trunc_bits)
    total = sum((a_bits >> np.uint64(i) & np.uint64(1)) * (b_bits << np.uint64(i) & kept) for i in range(frac_bits))
    rounded = total.astype(np.float32).astype(np.float64)
    return np.sign(a_fraction * b_fraction) * np.ldexp(rounded, a_exponent + b_exponent - 2 * frac_bits)


def products(a, b, multiplier):
    """Of floats for a Truncated. For a Table, of integers, whose signs an unsigned table applies afterwards."""
    if isinstance(multiplier, jaxdsp.Truncated):
        return truncated_products(a, b, multiplier.frac_bits, multiplier.trunc_bits)
    a, b, values = np.asarray(a, np.int64), np.asarray(b, np.int64), multiplier.values.astype(np.int64)
    if multiplier.signed:
        return values[a & 255, b & 255]
    return np.where((a < 0) != (b < 0), -1, 1) * values[abs(a), abs(b)]


def matmul(a, b, multiplier):
    return products(np.asarray(a)[..., :, :, None], np.asarray(b)[..., None, :, :], multiplier).sum(-2)


def conv(x, kernel, multiplier, strides=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1), groups=1):
    """A loop over groups and output pixels, for (image, height, width, channel)."""
    x = np.pad(x, [(0, 0), *padding, (0, 0)])
    spans = [(k - 1) * d + 1 for k, d in zip(kernel.shape, dilation, strict=False)]
    size = [(n - span) // s + 1 for n, span, s in zip(x.shape[1:], spans, strides, strict=False)]
    out = np.zeros((len(x), *size, groups, kernel.shape[-1] // groups))
    for g, (image, weights) in enumerate(zip(np.split(x, groups, -1), np.split(kernel, groups, -1), strict=True)):
        for i, j in itertools.product(*map(range, size)):
            patch = image[:, i * strides[0] :, j * strides[1] :][:, : spans[0] : dilation[0], : spans[1] : dilation[1]]
            out[:, i, j, g] = matmul(patch.reshape(len(x), -1), weights.reshape(-1, weights.shape[-1]), multiplier)
    return out.reshape(*out.shape[:3], -1)


def quantized(x, table, axis=None, scale=None):
    """The integers that stand for `x`, and their step."""
    largest = 127 if table.signed else 255
    if scale is None:
        scale = np.abs(x).max(axis, keepdims=True) / np.float32(largest)
    return np.clip(np.rint(x / np.float32(scale)), -largest, largest).astype(np.int64), np.float64(scale)


@functools.cache
def table(name):
    """All are asymmetric. "one-term", "offset" and the random ones have a 0 x 0 that is not 0."""
    rng, u = np.random.default_rng(0), np.arange(256)
    s = u.astype(np.int8).astype(np.int64)
    values, signed = {
        "one-term": (np.outer(s | 1, s & ~1 | 2), True),
        "halved": (np.outer(u >> 1, u >> 1 | 1), False),
        "low": (np.outer(s & ~3, s) + np.outer(s & 3, s & ~7), True),
        "offset": (np.outer(u & ~1, u & ~7) + np.outer(u & 1, u & 64) + 32, False),
        "medium": (rng.integers(-20, 20, (256, 18)) @ rng.integers(-20, 20, (18, 256)), True),
        "random": (rng.integers(-32768, 32768, (256, 256)), True),
        "random-unsigned": (rng.integers(0, 65536, (256, 256)), False),
    }[name]
    return jaxdsp.Table(values, signed=signed)


def multiplier(name):
    """A table by name, or a truncated multiplier by its two numbers."""
    return table(name) if isinstance(name, str) else jaxdsp.Truncated(*name)


def operands(multiplier, *shapes, seed=0):
    """Random operands: the table's integers, or floats."""
    rng = np.random.default_rng(seed)
    if isinstance(multiplier, jaxdsp.Truncated):
        return [rng.standard_normal(shape, np.float32) for shape in shapes]
    return [rng.integers(0, 256, shape).astype(np.int8 if multiplier.signed else np.uint8) for shape in shapes]
