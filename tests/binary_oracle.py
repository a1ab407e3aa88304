"""Signs and their products in plain NumPy."""

import itertools

import numpy as np


def signs(x):
    """As float64, in which their sums are exact. For values that are not subnormal."""
    return np.where(np.asarray(x, np.float64) >= 0, 1.0, -1.0)


def pack(x, axis=-1, spare=None):
    """With a generator as `spare`, the spare bits are random."""
    bits = np.moveaxis(signs(x) > 0, axis, -1)
    shape = (*bits.shape[:-1], -bits.shape[-1] % 32)
    bits = np.concatenate([bits, np.zeros(shape, bool) if spare is None else spare.random(shape) < 0.5], -1)
    return np.moveaxis(np.ascontiguousarray(np.packbits(bits, -1, bitorder="little")).view("<u4"), -1, axis)


def unpack(words, length, axis=-1):
    octets = np.ascontiguousarray(np.moveaxis(np.asarray(words), axis, -1)).view(np.uint8)
    return np.moveaxis(2.0 * np.unpackbits(octets, -1, length, bitorder="little") - 1, -1, axis)


def convolve(x, kernel, padding, strides=(1, 1), dilation=(1, 1), input_dilation=(1, 1), groups=1, pad_value=0):
    """A gather and a loop, for `x` (image, row, column, channel) and explicit padding."""
    size = [(n - 1) * d + 1 + sum(p) for n, d, p in zip(x.shape[1:3], input_dilation, padding, strict=True)]
    canvas = np.full((len(x), *size, x.shape[3]), float(pad_value))
    for i, j in np.ndindex(x.shape[1:3]):
        row, column = padding[0][0] + i * input_dilation[0], padding[1][0] + j * input_dilation[1]
        if 0 <= row < size[0] and 0 <= column < size[1]:
            canvas[:, row, column] = x[:, i, j]
    axes = zip(size, kernel.shape, dilation, strides, strict=False)
    starts = [range(0, n - (k - 1) * d, s) for n, k, d, s in axes]
    y = np.zeros((len(x), *map(len, starts), kernel.shape[3]))
    for (i, top), (j, left), (u, v) in itertools.product(*map(enumerate, starts), np.ndindex(kernel.shape[:2])):
        pixels = np.split(canvas[:, top + u * dilation[0], left + v * dilation[1]], groups, -1)
        y[:, i, j] += np.hstack([p @ k for p, k in zip(pixels, np.split(kernel[u, v], groups, -1), strict=True)])
    return y
