"""The beamformers with a complex64 operand, and their gradients."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from . import Workload, gradient_of, random
from .beamform import FUNCTIONS
from .correlate import CHANNEL_HZ

FLAG_CHANNEL_HZ = 155.52e6 / 512
_BEAM_VOLTAGES = 1 << 28  # Plain XLA takes as many channels at a time as have this many beam voltages.


def as_complex(x: jax.Array) -> jax.Array:
    return lax.complex(*jnp.unstack(x.astype(jnp.float32), axis=-1)) if x.dtype == jnp.int8 else x


def detect(y: Any, detector: str, integrate: int) -> Any:
    """The result, from NumPy's or JAX's beams (pol, beam, time)."""
    if detector == "voltage":
        return y.transpose(1, 2, 0)
    y = y.reshape(*y.shape[:2], -1, integrate)
    power = (y.real**2 + y.imag**2).sum(-1)
    if detector == "power":
        return power.sum(0)
    cross = y[0] * y[1].conj()
    return y.__array_namespace__().stack([*power, cross.real.sum(-1), cross.imag.sum(-1)], axis=-1)


def plain_xla(x: jax.Array, w: jax.Array, **detection: Any) -> jax.Array:
    """A complex64 product at full precision and a reduction."""

    def one_channel(operands: tuple[jax.Array, jax.Array]) -> jax.Array:
        x, w = map(as_complex, operands)
        subscripts = "tpa,bpa->pbt" if x.shape[1] == w.shape[1] else "tqa,bpa->pbt"
        return detect(jnp.einsum(subscripts, x, w, precision="highest"), **detection)

    channels = max(1, _BEAM_VOLTAGES // (x.shape[1] * w.shape[1] * w.shape[2]))
    return lax.map(one_channel, (x, w), batch_size=min(channels, len(x)))


def with_blas(x: jax.Array, w: jax.Array, **detection: Any) -> Callable[[], Any]:
    samples, weights = (np.asarray(as_complex(v)).swapaxes(1, 2) for v in (x, w))
    return lambda: [detect(w @ x.swapaxes(1, 2), **detection) for x, w in zip(samples, weights, strict=True)]


def shared_weights(name: str, channels: int, beams: int) -> Workload:
    """A snapshot of each channel through the same weights, for which XLA takes one product."""

    def operands(shrink: int) -> list[jax.Array]:
        return [random(0, (channels // shrink, 1, 2, 64), "complex64"), random(1, (beams, 2, 64), "complex64")]

    def plain(x: jax.Array, w: jax.Array) -> jax.Array:
        return (abs(jnp.einsum("ctpa,bpa->cbtp", x, w, precision="highest")) ** 2).sum(-1)

    shape = f"complex64; {channels:,} channels of one sample, 2 x 64 inputs, {beams:,} beams that they share, power"
    work = {"bfloat16": 16 * channels * 64 * beams * 6}
    return Workload(name, shape, FUNCTIONS["power"], operands, plain, work=work, implementations=(), headline=False)  # type: ignore[arg-type]


def row(
    name: str,
    antennas: int,
    beams: int,
    *,
    channels: int = 64,
    samples: int = 51200,
    pols: int = 2,
    dtypes: tuple[str, str] = ("int8", "complex64"),
    detector: str = "power",
    integrate: int = 16,
    precision: str = "highest",
    gradient: bool = False,
    channel_hz: float = CHANNEL_HZ,
    **fields: Any,
) -> Workload:
    """`pols` is that of the voltages. The weights have two."""

    def operands(shrink: int) -> list[jax.Array]:
        count = max(1, channels // shrink)
        length = samples * channels // (shrink * count) // integrate * integrate
        shapes = (count, length, pols, antennas), (count, beams, 2, antennas)
        return [random(i, shapes[i] + (2,) * (dtype == "int8"), dtype) for i, dtype in enumerate(dtypes)]

    window = {} if detector == "voltage" else {"integrate": integrate}
    function = functools.partial(FUNCTIONS[detector], precision=precision, **window)
    if not gradient:
        fields.setdefault("xla", functools.partial(plain_xla, detector=detector, integrate=integrate))
        fields.setdefault("numpy", functools.partial(with_blas, detector=detector, integrate=integrate))
    products = {"highest": (3, 6), "high": (2, 3), "default": (1, 1)}[precision]["int8" not in dtypes]
    shape = (
        f"{dtypes[0]} voltages, {dtypes[1]} weights; {channels:,} channels, {samples:,} samples, "
        f"{pols} x {antennas} inputs, {beams:,} dual-pol beams, {detector}"
    )
    return Workload(
        name,
        shape + f" over {integrate:,} samples" * bool(window) + ", with the weights' gradient" * gradient,
        gradient_of(function) if gradient else function,
        operands,
        work={"bfloat16": 16 * channels * samples * antennas * beams * products * (3 if gradient else 1)},
        signal_seconds=samples / channel_hz,
        **{"cpu_shrink": 64, "headline": False, "implementations": ()} | fields,
    )


FLOATS = ("complex64", "complex64")
flag = functools.partial(
    row, samples=4000, pols=1, dtypes=FLOATS, detector="coherency", integrate=40, channel_hz=FLAG_CHANNEL_HZ
)
headline = functools.partial(flag, headline=True, implementations=("mma", "cuda_simt", "pallas"), cpu_shrink=1)

WORKLOADS = [
    headline("flag-25x14", 38, 7, channels=25, required=0.016, goal=0.009, quoted={"original": 0.108}),
    headline(
        "flag-500x14",
        38,
        7,
        channels=500,
        required=0.28,
        goal=0.17,
        quoted={"original": 1.95, "tuned XLA": 0.69},
        cpu_shrink=4,
    ),
    headline(
        "flag-25x280", 38, 140, channels=25, required=0.19, goal=0.11, quoted={"original": 0.564, "tuned XLA": 0.39}
    ),
    flag("flag-25x14-ragged", 37, 7, channels=23, samples=3977, integrate=41, neighbour="flag-25x14"),
    flag("flag-500x18-ragged", 41, 9, channels=499, samples=3978, integrate=39, neighbour="flag-500x14"),
    flag("flag-25x278-ragged", 37, 139, channels=25, samples=3977, integrate=41, neighbour="flag-25x280"),
    flag("flag-one-channel", 38, 7, channels=1, samples=2_000_000, neighbour="flag-500x14"),
    flag("flag-one-window", 38, 7, channels=500, integrate=4000, neighbour="flag-500x14"),
    flag("flag-25x280-gradient", 38, 140, channels=25, gradient=True),
    row("float-64x1024", 64, 1024, implementations=("mma",)),
    row("float-64x1024-high", 64, 1024, precision="high", xla=None),
    row("float-64x1024-default", 64, 1024, precision="default", xla=None),
    row("float-64x1024-gradient", 64, 1024, gradient=True),
    row("float-64x1024-coherency", 64, 1024, detector="coherency", xla=None),
    row("float-61x1000-ragged", 61, 1000, samples=51187, integrate=17, neighbour="float-64x1024", xla=None),
    row("float-65x1025-ragged", 65, 1025, neighbour="float-64x1024", xla=None),
    row("float-64x32", 64, 32),
    row("float-64x32-voltage", 64, 32, detector="voltage"),
    row("float-512x256", 512, 256, channels=8),
    row("float-complex-64x256", 64, 256, channels=16, dtypes=FLOATS),
    row("float-complex-512x256", 512, 256, channels=2, dtypes=FLOATS),
    row("float-int8-weights", 64, 256, channels=16, dtypes=("complex64", "int8")),
    row("float-snapshot", 64, 4096, channels=256, samples=1, integrate=1),
    row("float-one-block", 1024, 64, channels=1, samples=1024, dtypes=FLOATS, cpu_shrink=1),
    row("float-one-beam", 1024, 1, channels=8, samples=8192, dtypes=FLOATS, implementations=("mma",), cpu_shrink=8),
    shared_weights("float-shared-weights", 4096, 4096),
]
