import functools

import approx_oracle as oracle
import numpy as np

import jaxdsp
from operations import ALL, Entry, KernelCall

SHORT = jaxdsp.Truncated(8, 4)
MATRICES = (5, 19), (19, 7)
PADDING = (1, 1), (0, 1)


def bound(function, name, **options):
    return functools.partial(function, multiplier=oracle.multiplier(name), **options)


def floats(*shapes):
    return lambda rng: tuple(rng.standard_normal(shape, np.float32) for shape in shapes)


def of_exact(product):
    """The straight-through rule of a bilinear `product`."""
    return lambda operands, tangents: product(tangents[0], operands[1]) + product(operands[0], tangents[1])


def quantized_matmul(a, b):
    table = oracle.table("offset")
    (a, a_scale), (b, b_scale) = oracle.quantized(a, table), oracle.quantized(b, table, axis=0)
    return oracle.matmul(a, b, table) * a_scale * b_scale


def conv(x, kernel, multiplier=SHORT):
    return oracle.conv(x[None], kernel, multiplier, padding=PADDING)[0]


ENTRIES = [
    Entry(
        "approx-multiply",
        lambda a, b, implementation=None: jaxdsp.approx_multiply(a, b, SHORT),
        floats((3, 7), (3, 7)),
        functools.partial(oracle.products, multiplier=SHORT),
        implementations=("reference",),
        tangent=of_exact(np.multiply),
    ),
    Entry(
        "approx-matmul-truncated",
        bound(jaxdsp.approx_matmul, (8, 4)),
        floats(*MATRICES),
        bound(oracle.matmul, (8, 4)),
        tolerance=1e-6,
        tangent=of_exact(np.matmul),
    ),
    Entry(
        "approx-matmul-quantized",
        bound(jaxdsp.approx_matmul, "offset"),
        floats(*MATRICES),
        quantized_matmul,
        tolerance=1e-6,
        implementations=("reference", "cuda"),
        broadcasts=False,  # A whole first operand shares one scale.
        tangent=of_exact(np.matmul),
    ),
    *(
        Entry(
            f"approx-matmul-table-{name}",
            bound(jaxdsp.approx_matmul, name),
            lambda rng: tuple(rng.integers(-128, 128, shape, np.int8) for shape in MATRICES),
            bound(oracle.matmul, name),
            implementations=implementations,
        )
        for name, implementations in [("low", ("cuda",)), ("random", ALL)]
    ),
    Entry(
        "approx-conv",
        bound(jaxdsp.approx_conv, (8, 4), padding=PADDING),
        floats((4, 3, 3), (3, 2, 3, 5)),
        conv,
        tolerance=1e-6,
        implementations=("reference", "cuda"),
        broadcasts=False,  # A kernel has no batch axes.
        tangent=of_exact(functools.partial(conv, multiplier=jaxdsp.Truncated(24))),
    ),
]


def matmul_call(name, multiplier, dtype, sizes=(65536, 800, 128), implementation="cuda"):
    operands = (sizes[:2], dtype), (sizes[1:], dtype)
    return KernelCall(f"approx-{name}", bound(jaxdsp.approx_matmul, multiplier), operands, implementation)


KERNEL_CALLS = [
    matmul_call("truncated", (16, 12), np.float32),
    matmul_call("factors-ragged", "low", np.int8, (65531, 799, 127)),
    matmul_call("raw-weights", (8, 4), np.float32, (4096, 4096, 4096)),
    matmul_call("rows", "random", np.int8),
    matmul_call("each-product", (20, 24), np.float32, implementation="cuda_simt"),
    KernelCall(
        "approx-conv",
        bound(jaxdsp.approx_conv, (8, 4)),
        (((128, 32, 32, 64), np.float32), ((3, 3, 64, 128), np.float32)),
    ),
]
