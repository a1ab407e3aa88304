import functools

import jax
import numpy as np

import jaxdsp
from operations import ALL, Entry, KernelCall, pick, size
from operations.beamform import TOLERANCE, beams, coherency, incoherent, power
from support import as_complex, complex64, int8

FUNCTIONS = {"voltage": jaxdsp.beamform, "power": jaxdsp.beamform_power, "coherency": jaxdsp.beamform_coherency}


def function(detector, integrate, **options):
    return functools.partial(
        FUNCTIONS[detector], **options, **({} if detector == "voltage" else {"integrate": integrate})
    )


def detected(detector, integrate, voltages, weights):
    if detector == "voltage":
        return beams(voltages, weights)
    return {"power": power, "coherency": coherency}[detector](voltages, weights, integrate)


def cotangents(detector, integrate, x, w, cotangent):
    """Those of the voltages and the weights: the chain rule through the beams, written out in complex128."""
    y, c = beams(x, w), np.repeat(cotangent, integrate, axis=2)
    if detector == "power":
        c = 2 * c[..., None] * y.conj()
    elif detector == "coherency":
        cross = c[..., 2] - 1j * c[..., 3]
        c = 2 * c[..., :2] * y.conj() + np.stack([cross, cross.conj()], -1) * y[..., ::-1].conj()
    x, w = as_complex(x), as_complex(w)
    per_pol = np.einsum("fbtp,fbpa->ftpa", c, w), np.einsum("fbtp,ftpa->fbpa", c, x)
    return [g.sum(2, keepdims=True) if z.shape[2] == 1 else g for g, z in zip(per_pol, (x, w), strict=True)]


def operand(rng, dtype, *shape):
    return int8(rng, *shape, 2) if dtype == "int8" else complex64(rng, *shape)


def entry(detector, voltages, weights):
    return Entry(
        f"beamform-{detector}-{voltages}-{weights}",
        function(detector, 3),
        lambda rng: (operand(rng, voltages, 12, 2, 5), operand(rng, weights, 3, 2, 5)),
        functools.partial(detected, detector, 3),
        TOLERANCE,
        implementations=("reference", "cuda"),
    )


ENTRIES = [entry("power", "int8", "complex64"), entry("coherency", "complex64", "int8")]


def gradient(forward, index):
    return lambda *operands, **options: jax.grad(lambda *x: (forward(*x, **options) ** 2).sum(), index)(*operands)


FLAG = ((25, 4000, 1, 38), np.complex64)
MEERKAT = ((64, 51200, 2, 64, 2), np.int8), ((64, 1024, 2, 64), np.complex64)
LARGE_ARRAY = ((8, 4096, 2, 509), np.complex64), ((8, 100, 2, 509, 2), np.int8)
KERNEL_CALLS = [
    KernelCall("flag-25x14", function("coherency", 40), (FLAG, ((25, 7, 2, 38), np.complex64))),
    KernelCall("flag-25x280", function("coherency", 40), (FLAG, ((25, 140, 2, 38), np.complex64))),
    KernelCall("beam-float-weights-and-gradient", gradient(function("power", 16), 1), MEERKAT),
    KernelCall("beam-float-large-array", function("voltage", 1), LARGE_ARRAY),
]


def draw_beams(rng, dtypes=("int8", "int8")):
    detector, average = pick(rng, "power", *FUNCTIONS), pick(rng, False, True)
    pols = pick(rng, (2, 2), (2, 2), (1, 2), (2, 1), *[(1, 1), (3, 3)] * (detector != "coherency"))
    limits = pick(rng, (20, 50, 150, 150), (300, 4, 70, 300), (3, 3000, 40, 20), (8, 16, 1100, 70))
    windows, integrate, antennas, count = (size(rng, most) for most in limits)
    shapes = (windows * integrate, pols[0], antennas), (count, pols[1], antennas)
    options = {} if detector == "voltage" else {"average": average}
    return Entry(
        f"{detector} {dtypes} {shapes} over {integrate} {options}",
        function(detector, integrate, **options),
        lambda rng: tuple(operand(rng, dtype, *shape) for dtype, shape in zip(dtypes, shapes, strict=True)),
        lambda x, w: detected(detector, integrate, x, w) / (integrate if options.get("average") else 1),
        0 if (detector, *dtypes) == ("voltage", "int8", "int8") else TOLERANCE,
        implementations=ALL if dtypes[0] == dtypes[1] else ("reference", "cuda"),
    )


def draw_float_beams(rng):
    return draw_beams(rng, pick(rng, ("complex64", "complex64"), ("int8", "complex64"), ("complex64", "int8")))


def draw_gradient(rng):
    """The weights' gradient, and the voltages' if they are floats."""
    detector, dtype, pols = pick(rng, "power", "coherency"), pick(rng, "int8", "complex64"), pick(rng, 1, 2, 2)
    windows, integrate, antennas, count = (size(rng, most) for most in (20, 50, 150, 150))
    shape, first = (count, windows, *[4] * (detector == "coherency")), int(dtype == "int8")

    def pull(x, w, cotangent, implementation):
        return jax.vjp(function(detector, integrate, implementation=implementation), x, w)[1](cotangent)[first:]

    return Entry(
        f"gradient of {detector} {dtype} {windows * integrate, pols, antennas} to {shape}",
        pull,
        lambda rng: (
            operand(rng, dtype, windows * integrate, pols, antennas),
            complex64(rng, count, 2, antennas),
            rng.standard_normal(shape, np.float32),
        ),
        lambda *operands: [g[0] for g in cotangents(detector, integrate, *(x[None] for x in operands))][first:],
        2 * TOLERANCE,
        implementations=("reference", "cuda"),
    )


def draw_incoherent(rng):
    dtype, integrate = pick(rng, "int8", "complex64"), size(rng, 100)
    shape = integrate * size(rng, 20), pick(rng, 1, 2), size(rng, 300)
    return Entry(
        f"incoherent {dtype} {shape} over {integrate}",
        lambda voltages, implementation: jaxdsp.incoherent_power(voltages, integrate=integrate),
        lambda rng: (operand(rng, dtype, *shape),),
        functools.partial(incoherent, integrate=integrate),
        TOLERANCE,
        implementations=("reference",),
    )


DRAWS = [draw_beams, draw_beams, draw_float_beams, draw_float_beams, draw_gradient, draw_incoherent]
