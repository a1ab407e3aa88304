import functools

import binary_oracle as oracle
import jax.numpy as jnp
import numpy as np

import jaxdsp
from operations import Entry, KernelCall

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
]
