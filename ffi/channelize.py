"""Tile plans for the polyphase filter bank.

Most numbers of channels with small factors take two kernels, which share the FFT. Others have XLA's FFT between two.
"""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp

from . import Gpu, Kernel, Unsupported, ceil_div, launch

MAX_TAPS = 32  # A thread keeps four registers for each.
FILTER_THREADS = 256
FILTER_STEP = 8
FILTER_LANES = 16
FILTER_BLOCKS = 24  # For each multiprocessor.
FOLD_LANES = 16
FOLD_HEIGHTS = (16, 14, 12, 10, 8)
PASS_POINTS = 16  # The longest DFT in registers.
MIN_TILE_ROWS = 8
MAX_TILE_ROWS = 32  # Unless so few rows leave a block short of 256 threads.
TILE_GROUP = 32
SAMPLE_TYPES = {"int8": "i8", "int16": "i16", "float32": "float", "complex64": "float"}

type Constants = dict[str, int | str]


@dataclasses.dataclass(frozen=True)
class _Call:
    """`points` is the number of channels, and a row is one spectrum of one input."""

    gpu: Gpu
    items: int
    taps: int
    spectra: int
    inputs: int
    points: int
    real: bool
    delayed: bool
    masked: bool
    quantized: bool
    dithered: bool

    @classmethod
    def of(cls, gpu: Gpu, items: int, samples: jax.Array, taps: jax.Array, valid: jax.Array, **flags: bool) -> "_Call":
        if samples.dtype.name not in SAMPLE_TYPES or taps.dtype != jnp.float32:
            raise Unsupported("it works in single precision")
        if len(taps) > MAX_TAPS:
            raise Unsupported(f"it takes at most {MAX_TAPS} taps, not {len(taps)}")
        if max(valid.size, taps.size) >= 2**31:
            raise Unsupported("it takes fewer than 2^31 spectra of all inputs, and fewer than 2^31 weights")
        spectra, inputs = valid.shape
        return cls(gpu, items, len(taps), spectra, inputs, taps.shape[1] // (2 if flags["real"] else 1), **flags)

    @property
    def rows(self) -> int:
        return self.spectra * self.inputs

    @property
    def constants(self) -> Constants:
        return {
            "Voltage": "u16" if self.quantized else "float2",
            "TAPS": self.taps,
            "SPECTRA": self.spectra,
            "INPUTS": self.inputs,
            "ROWS": self.rows,
            "POINTS": self.points,
            "REAL": self.real,
            "BY_INPUT": self.delayed,
            "MASKED": self.masked,
            "QUANTIZE": self.quantized,
            "DITHER": self.dithered,
        }

    def run(self, step: int, blocks: float) -> int:
        """Each run of spectra loads the filter's length again, so runs are only as short as filling the GPU needs."""
        runs = math.ceil(FILTER_BLOCKS * self.gpu.multiprocessors / (self.items * blocks))
        return step * ceil_div(self.spectra, step * runs)


@dataclasses.dataclass(frozen=True)
class _Split:
    """An FFT as a pass of `height` points in the first kernel and `passes` in the second, on `tile` rows a block."""

    height: int
    passes: tuple[int, ...]
    tile: int
    resident_threads: int

    @property
    def width(self) -> int:
        return math.prod(self.passes)

    @property
    def team(self) -> int:
        """The threads for a row."""
        return ceil_div(self.width // max(self.passes), round(PASS_POINTS / max(self.passes)))

    @property
    def shared_bytes(self) -> int:
        """The twiddle factors, and each row's buffer and count."""
        return 16 * self.width + self.tile * (8 * (self.width | 1) + 4)


def channelize(
    gpu: Gpu,
    items: int,
    tail: jax.Array,
    samples: jax.Array,
    taps: jax.Array,
    offsets: jax.Array,
    gains: jax.Array,
    valid: jax.Array,
    seeds: jax.Array,
    **flags: bool,
) -> Any:
    """Voltages `(channel, spectrum, input[,2])` and, if they are quantised, clip counts `(spectrum, input)`.

    Args:
        tail, samples: `(time, input[,2])`. The tail ends with a spare sample, so that it is never empty.
        taps: `(tap, frame)`.
        offsets: `(input,)`, the sample at which each input's first frame starts.
        gains: `(input or 1, channel or 1)`.
        valid, seeds: `(spectrum, input)`.
        flags: `real` and `quantized`. Also `delayed`, `masked` and `dithered`, without which `offsets`, `valid` and
            `seeds` go unread.
    """
    call = _Call.of(gpu, items, samples, taps, valid, **flags)
    spectra, inputs, points, quantized = call.spectra, call.inputs, call.points, call.quantized
    streams, layout = _streams(call, tail, samples, offsets, taps.shape[1])
    if split := _split(call):
        gains = gains.T
        first, second = _fold(call, split, layout), _transform(call, split, _gain_strides(gains, "CHANNEL", "INPUT"))
    else:
        first, second = _filter(call, layout), _finish(call, _gain_strides(gains, "INPUT", "CHANNEL"))
    filtered = launch(gpu, first, (*streams, taps), jax.ShapeDtypeStruct((call.rows, points), jnp.complex64))
    results = (
        jax.ShapeDtypeStruct((points, spectra, inputs, *(2,) * quantized), jnp.int8 if quantized else jnp.complex64),
        jax.ShapeDtypeStruct((second.constants["COUNTS"] if quantized else 1, spectra, inputs), jnp.int32),
    )
    bins = filtered if split else jnp.fft.fft(filtered)
    # An array that is there anyway stands in for those that go unread, so that no kernel has to make them.
    operands = (bins, gains, valid if call.masked else bins, seeds if call.dithered else bins)
    voltages, clipped = launch(gpu, second, operands, results)
    return (voltages, clipped.sum(0, dtype=jnp.int32)) if quantized else voltages


def taps_cotangent(
    gpu: Gpu,
    items: int,
    tail: jax.Array,
    samples: jax.Array,
    taps: jax.Array,
    offsets: jax.Array,
    filtered: jax.Array,
    **flags: bool,
) -> jax.Array:
    """The cotangent of the taps, from that of the filtered frames: complex64 `(spectrum, input, point)`."""
    call = _Call.of(gpu, items, samples, taps, filtered[..., 0], **flags)
    streams, layout = _streams(call, tail, samples, offsets, taps.shape[1])
    kernel = _filter(call, layout, "pfb_taps.cu", resident_taps=8)
    shape = jax.ShapeDtypeStruct((kernel.constants["PARTS"], call.taps, call.points, 2), jnp.float32)
    parts = launch(gpu, kernel, (*streams, filtered), shape)
    return parts.sum(0).reshape(taps.shape) if call.real else parts.sum((0, 3))


def _streams(
    call: _Call, tail: jax.Array, samples: jax.Array, offsets: jax.Array, frame: int
) -> tuple[tuple[jax.Array, ...], Constants]:
    """The head, the samples and the offsets as the FIR reads them, and their layout."""
    length, tail_length, inputs, delayed = len(samples), len(tail) - 1, call.inputs, call.delayed
    parts = 1 if call.real else 2
    head = jnp.concatenate([tail[:-1], samples[: max(FILTER_STEP, call.taps) * frame]]) if tail_length else samples
    layout: Constants = {
        "Sample": SAMPLE_TYPES[samples.dtype.name],
        "TAIL": tail_length,
        "HEAD": len(head),
        "LENGTH": length,
        "TIME_STRIDE": parts * (1 if delayed else inputs),
        "HEAD_INPUT_STRIDE": parts * (len(head) if delayed else 1),
        "INPUT_STRIDE": parts * (length if delayed else 1),
    }
    # Inputs that are read at different times share no sectors, so each gets its own row first.
    return (head.swapaxes(0, 1), samples.swapaxes(0, 1), offsets) if delayed else (head, samples, samples), layout


def _gain_strides(gains: jax.Array, outer: str, inner: str) -> Constants:
    strides = {outer: gains.shape[1] * (len(gains) > 1), inner: int(gains.shape[1] > 1)}
    return {"GAINS": gains.size, **{f"GAIN_{axis}_STRIDE": stride for axis, stride in strides.items()}}


def _split(call: _Call) -> _Split | None:
    """The FFT in the tallest first pass and the fewest, most even later ones, if there are such and they fit."""
    sizes = range(1, PASS_POINTS + 1)
    for height, count in itertools.product(FOLD_HEIGHTS, (1, 2, 3)):
        choices = [
            p for p in itertools.combinations_with_replacement(sizes, count) if height * math.prod(p) == call.points
        ]
        if not choices:
            continue
        # 64 registers a thread are enough only for passes that are powers of two, with no dither.
        lean = call.points.bit_count() == 1 and not call.dithered
        split = _Split(height, min(choices, key=sum), MIN_TILE_ROWS, 1024 if lean else 832)
        if split.tile * split.team > 1024 or split.shared_bytes > call.gpu.shared_bytes:
            return None
        while True:
            wider = dataclasses.replace(split, tile=2 * split.tile)
            most = split.resident_threads // 2 if wider.tile <= MAX_TILE_ROWS else 256
            if wider.tile * wider.team > most or wider.shared_bytes > call.gpu.shared_bytes:
                return split
            split = wider
    return None


def _fold(call: _Call, split: _Split, layout: Constants) -> Kernel:
    step, threads, columns = split.height // 2, split.height * FOLD_LANES, split.width * call.inputs
    run = call.run(step, columns / FOLD_LANES)
    plan = {
        "HEIGHT": split.height,
        "WIDTH": split.width,
        "APART": split.width,
        "LANES": FOLD_LANES,
        "STEP": step,
        "RUN": run,
        "RESIDENT": 512 // threads if call.taps <= 16 else 1,
    }
    blocks = ceil_div(ceil_div(call.spectra, run) * columns, FOLD_LANES)
    return Kernel("pfb_fold.cu", call.constants | layout | plan, blocks, threads, shared_bytes=2 * step * threads * 8)


def _transform(call: _Call, split: _Split, gains: Constants) -> Kernel:
    threads, bins, tiles = split.tile * split.team, split.height + call.real, ceil_div(call.rows, split.tile)
    group = ceil_div(tiles, ceil_div(tiles, TILE_GROUP))
    plan = {
        "HEIGHT": split.height,
        "WIDTH": split.width,
        **dict(zip(("FIRST", "SECOND", "THIRD"), (*split.passes, 1, 1), strict=False)),
        "TEAM": split.team,
        "TILE": split.tile,
        "GROUP": group,
        "ABREAST": 1 if call.delayed else min(split.tile, 1 << (call.inputs - 1).bit_length()),
        "COUNTS": bins,
        "RESIDENT": max(1, split.resident_threads // threads),
    }
    blocks = ceil_div(tiles, group) * group * bins
    return Kernel("pfb_transform.cu", call.constants | gains | plan, blocks, threads, split.shared_bytes)


def _filter(call: _Call, layout: Constants, file: str = "pfb_filter.cu", resident_taps: int = 16) -> Kernel:
    """Up to `resident_taps`, the registers suffice for two blocks at once."""
    tiles = ceil_div(call.inputs, 1 if call.delayed else FILTER_LANES)
    lanes = ceil_div(call.inputs, tiles)
    columns = FILTER_THREADS // lanes // 8 * 8
    run = call.run(FILTER_STEP, tiles * call.points / columns)
    plan = {
        "APART": 1,
        "LANES": lanes,
        "COLUMNS": columns,
        "STEP": FILTER_STEP,
        "RUN": run,
        "PARTS": tiles * ceil_div(call.spectra, run),
        "RESIDENT": 2 if call.taps <= resident_taps else 1,
    }
    blocks = tiles * ceil_div(ceil_div(call.spectra, run) * call.points, columns)
    return Kernel(file, call.constants | layout | plan, blocks, threads=lanes * columns)


def _finish(call: _Call, gains: Constants) -> Kernel:
    tile_rows, bin_tiles = 64, ceil_div(call.points // 2 + 1, 32)
    plan = {"TILE_ROWS": tile_rows, "COUNTS": bin_tiles}
    blocks = bin_tiles * ceil_div(call.rows, tile_rows)
    return Kernel("pfb_finish.cu", call.constants | gains | plan, blocks, threads=256)
