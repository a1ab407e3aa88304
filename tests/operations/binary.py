import functools

import binary_oracle as oracle
import jax.numpy as jnp
import numpy as np

import jaxdsp
from operations import Entry, KernelCall, pick, size, window

WINDOW = {"strides": (2, 1), "padding": ((1, 1), (0, 1))}


def normal(*shapes):
    return lambda rng: tuple(rng.standard_normal(shape, np.float32) for shape in shapes)


def words(rng, *shape):
    return rng.integers(0, 2**32, shape, np.uint32)


def convolve(x, kernel):
    return oracle.convolve(x[None], kernel, **WINDOW)[0]


def straight_through(product):
    def tangent(operands, tangents):
        (a, b), (da, db) = (
            map(oracle.signs, operands),
            (t * (abs(x) <= 1) for x, t in zip(operands, tangents, strict=True)),
        )
        return product(da, b) + product(a, db)

    return tangent


def of_signs(product):
    return lambda a, b: product(oracle.signs(a), oracle.signs(b))


ENTRIES = [
    Entry(
        "xnor_matmul",
        functools.partial(jaxdsp.xnor_matmul, length=270),
        lambda rng: (words(rng, 6, 9), words(rng, 9, 5)),
        lambda a, b: oracle.unpack(a, 270) @ oracle.unpack(b, 270, 0),
    ),
    Entry(
        "binary_matmul",
        jaxdsp.binary_matmul,
        normal((6, 33), (33, 5)),
        of_signs(np.matmul),
        tangent=straight_through(np.matmul),
    ),
    Entry(
        "binary_conv",
        functools.partial(jaxdsp.binary_conv, **WINDOW),
        normal((4, 3, 33), (3, 2, 33, 5)),
        of_signs(convolve),
        broadcasts=False,
        tangent=straight_through(convolve),
    ),
]


def xnor(name, m, k, n, thresholds=False, implementation="cuda"):
    def function(a, b, thresholds=None, **options):
        return jaxdsp.xnor_matmul(a, b, length=k, thresholds=thresholds, **options)

    operands = ((m, -(-k // 32)), np.uint32), ((-(-k // 32), n), np.uint32), ((n,), np.int32)
    return KernelCall(name, function, operands[: 2 + thresholds], implementation)


KERNEL_CALLS = [
    xnor("xnor-64", 64, 8191, 8191),
    xnor("xnor-8192", 8192, 8192, 8192, thresholds=True),
    xnor("xnor-simt", 8192, 8191, 8191, implementation="cuda_simt"),
    KernelCall("sign-8159", jaxdsp.binary_matmul, (((8190, 8159), jnp.bfloat16), ((8159, 8189), jnp.bfloat16))),
    KernelCall("sign-conv", jaxdsp.binary_conv, (((64, 56, 56, 210), np.float32), ((3, 3, 210, 255), np.float32))),
    KernelCall(
        "sign-conv-groups",
        functools.partial(jaxdsp.binary_conv, groups=50),
        (((64, 28, 28, 250), np.float32), ((3, 3, 5, 250), np.float32)),
    ),
]


def packed_entry(name, rng, function, shapes, sums):
    """Of words whose spare bits are random. Half of these entries compare their sums with thresholds."""
    count = pick(rng, 2, 3)
    return Entry(
        f"{name} {shapes}{' with thresholds' * (count == 3)}",
        lambda a, b, thresholds=None, **options: function(a, b, thresholds=thresholds, **options),
        lambda rng: (*(words(rng, *s) for s in shapes), rng.integers(-9, 9, shapes[1][-1], np.int32))[:count],
        lambda a, b, *thresholds: oracle.pack(sums(a, b) - thresholds[0]) if thresholds else sums(a, b),
    )


def matrix_sizes(rng):
    return (
        size(rng, most) for most in pick(rng, (600, 3000, 600), (600, 3000, 600), (70, 9000, 300), (40, 80_000, 40))
    )


def draw_xnor_matmul(rng, sizes=None):
    m, k, n = sizes or matrix_sizes(rng)
    return packed_entry(
        f"xnor_matmul {k}",
        rng,
        functools.partial(jaxdsp.xnor_matmul, length=k),
        ((m, -(-k // 32)), (-(-k // 32), n)),
        lambda a, b: oracle.unpack(a, k) @ oracle.unpack(b, k, 0),
    )


def draw_large_xnor_matmul(rng):
    return draw_xnor_matmul(rng, (256 + size(rng, 200), 1024 + size(rng, 2000), 192 + size(rng, 200)))


def numbers(dtype, *shapes):
    return lambda rng: tuple(rng.integers(-128, 128, shape).astype(dtype) for shape in shapes)


def draw_binary_matmul(rng):
    (m, k, n), dtype = matrix_sizes(rng), pick(rng, "float32", "bfloat16", "float16", "int8", "int32")
    operands = numbers(dtype, (m, k), (k, n))
    return Entry(f"binary_matmul {dtype} {m, k, n}", jaxdsp.binary_matmul, operands, of_signs(np.matmul))


def convolution(rng):
    """The shapes of the images and the kernel, and the options."""
    image, taps, options = window(rng, padding=-1)
    groups = pick(rng, 1, 1, 1, 2, 3, 40)
    channels, features = (size(rng, 300 // groups) for _ in range(2))
    options |= {
        "groups": groups,
        "pad_value": pick(rng, 0, 0, 1, -1),
        "input_dilation": pick(rng, (1, 1), (1, 1), (2, 3)),
    }
    return (size(rng, 4), *image, groups * channels), (*taps, channels, groups * features), options


def draw_binary_conv(rng):
    (x, kernel, options), dtype = convolution(rng), pick(rng, "float32", "bfloat16", "int8")
    return Entry(
        f"binary_conv {dtype} {x} {kernel} {options}",
        functools.partial(jaxdsp.binary_conv, **options),
        numbers(dtype, x, kernel),
        of_signs(functools.partial(oracle.convolve, **options)),
    )


def draw_xnor_conv(rng):
    (*images, channels), (*taps, length, features), options = convolution(rng)
    return packed_entry(
        f"xnor_conv {channels} {options}",
        rng,
        functools.partial(jaxdsp.xnor_conv, channels=channels, **options),
        ((*images, -(-channels // 32)), (*taps, -(-length // 32), features)),
        lambda x, kernel: oracle.convolve(oracle.unpack(x, channels), oracle.unpack(kernel, length, -2), **options),
    )


DRAWS = [draw_xnor_matmul, draw_large_xnor_matmul, draw_binary_matmul, draw_binary_conv, draw_xnor_conv]
