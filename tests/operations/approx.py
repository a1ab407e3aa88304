import functools

import approx_oracle as oracle
import numpy as np

import jaxdsp
from operations import ALL, Entry, KernelCall, pick, size, window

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
    matmul_call("wide-tiles", "low", np.int8, (4096, 4096, 4096)),
    matmul_call("dense-floats", (8, 1), np.float32, (4096, 4096, 4096)),
    matmul_call("dense-codes", "one-term", np.int8, (4095, 4097, 4093)),
    matmul_call("rows", "random", np.int8),
    matmul_call("each-product", (20, 24), np.float32, implementation="cuda_simt"),
    KernelCall(
        "approx-conv",
        bound(jaxdsp.approx_conv, (8, 4)),
        (((128, 32, 32, 64), np.float32), ((3, 3, 64, 128), np.float32)),
    ),
]


def draw_product(name, rng, function, expected, shapes, implementations=ALL, **options):
    bits = int(rng.integers(1, 25))
    truncated = bits, int(rng.integers(0, min(2 * bits - 1, 13)))
    which = pick(rng, (8, 4), truncated, truncated, "low", "offset", "medium", "random", "random-unsigned")
    return Entry(
        f"{name} {which} {shapes} {options}",
        bound(function, which, **options),
        lambda rng: oracle.operands(oracle.multiplier(which), *shapes, seed=rng),
        bound(expected, which, **options),
        tolerance=0 if expected is oracle.products else 2e-6,
        implementations=implementations,
    )


def draw_multiply(rng):
    def multiply(a, b, multiplier, implementation):
        return jaxdsp.approx_multiply(a, b, multiplier)

    rows, columns = size(rng, 100), size(rng, 100)
    shapes = (rows, columns), pick(rng, (rows, columns), (rows, 1), (columns,))
    return draw_product("approx_multiply", rng, multiply, oracle.products, shapes, ("reference",))


def draw_matmul(rng):
    m, k, n = (size(rng, most) for most in pick(rng, (300, 70, 140), (20, 2100, 40), (1100, 40, 20), (8, 200, 600)))
    return draw_product("approx_matmul", rng, jaxdsp.approx_matmul, oracle.matmul, ((m, k), (k, n)))


def draw_conv(rng):
    (image, taps, options), groups = window(rng, padding=0), pick(rng, 1, 1, 1, 2, 3, 24)
    channels, features = (size(rng, 70 // groups) for _ in range(2))
    shapes = (size(rng, 3), *image, groups * channels), (*taps, channels, groups * features)
    return draw_product("approx_conv", rng, jaxdsp.approx_conv, oracle.conv, shapes, groups=groups, **options)


DRAWS = [draw_multiply, draw_matmul, draw_matmul, draw_conv]
