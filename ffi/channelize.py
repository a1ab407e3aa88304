"""Tile plans for the polyphase filter bank: the FIR, then the FFT with all that follows it."""

import jax
import jax.numpy as jnp

from . import Gpu, Kernel, Unsupported, ceil_div, launch

MAX_TAPS = 32  # A thread keeps four registers for each.
FILTER_THREADS = 256
FILTER_STEP = 8
FILTER_LANES = 16
FUSED_POINTS = tuple(2**n for n in range(5, 14))
SECTOR_BYTES = 32
SAMPLE_TYPES = {"int8": "i8", "int16": "i16", "float32": "float", "complex64": "float"}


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
    *,
    real: bool,
    delayed: bool,
    quantized: bool,
    dithered: bool,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Voltages `(channel, spectrum, input[,2])` and, if they are quantised, clip counts `(spectrum, input)`.

    Args:
        tail, samples: `(time, input[,2])`. The tail ends with a spare sample, so that it is never empty.
        taps: `(tap, frame)`.
        offsets: `(input,)`, the sample at which each input's first frame starts.
        gains: `(input or 1, channel or 1)`.
        valid, seeds: `(spectrum, input)`.
    """
    if samples.dtype.name not in SAMPLE_TYPES or taps.dtype != jnp.float32 or gains.dtype != jnp.complex64:
        raise Unsupported("it works in single precision")
    if len(taps) > MAX_TAPS:
        raise Unsupported(f"it takes at most {MAX_TAPS} taps, not {len(taps)}")
    (spectra, inputs), points = valid.shape, taps.shape[1] // (2 if real else 1)
    rows = spectra * inputs
    if max(rows, taps.size) >= 2**31:
        raise Unsupported("it takes fewer than 2^31 spectra of all inputs, and fewer than 2^31 weights")
    filtered = _filter(gpu, items, tail, samples, taps, offsets, spectra, real, delayed)

    constants: dict[str, int | str] = {
        "Voltage": "u16" if quantized else "float2",
        "POINTS": points,
        "ROWS": rows,
        "INPUTS": inputs,
        "GAIN_INPUTS": gains.shape[0],
        "GAIN_CHANNELS": gains.shape[1],
        "REAL": real,
        "QUANTIZE": quantized,
        "DITHER": dithered,
    }
    kernel = _transform(gpu, items, constants, points, rows, voltage_bytes=2 if quantized else 8)
    if kernel is None:
        filtered, kernel = jnp.fft.fft(filtered), _finish(constants, points, rows)
    operands = (filtered, gains, valid, seeds)
    if not quantized:
        results = jax.ShapeDtypeStruct((points, spectra, inputs), jnp.complex64), jax.ShapeDtypeStruct((1,), jnp.int32)
        return launch(gpu, kernel, operands, results)[0]
    counts = jax.ShapeDtypeStruct((spectra, inputs, kernel.constants["COUNTS"]), jnp.int32)
    results = jax.ShapeDtypeStruct((points, spectra, inputs, 2), jnp.int8), counts
    voltages, clipped = launch(gpu, kernel, operands, results)
    return voltages, clipped.sum(-1, dtype=jnp.int32)


def _filter(
    gpu: Gpu,
    items: int,
    tail: jax.Array,
    samples: jax.Array,
    taps: jax.Array,
    offsets: jax.Array,
    spectra: int,
    real: bool,
    delayed: bool,
) -> jax.Array:
    """complex64 `(spectrum, input, point)`."""
    (length, inputs), tail_length = samples.shape[:2], len(tail) - 1
    points, parts = (taps.shape[1] // 2, 1) if real else (taps.shape[1], 2)
    if delayed:
        # Inputs that are read at different times share no sectors, so each gets its own row first.
        tail, samples = tail.swapaxes(0, 1), samples.swapaxes(0, 1)
        lanes, time_stride, input_strides = 1, parts, (parts * (tail_length + 1), parts * length)
    else:
        lanes = ceil_div(inputs, ceil_div(inputs, FILTER_LANES))
        time_stride, input_strides = parts * inputs, (parts, parts)
    columns = FILTER_THREADS // lanes // 8 * 8

    # Each run of spectra loads the filter's length again, so runs are only as short as filling the GPU needs.
    tiles = ceil_div(inputs, lanes)
    runs = ceil_div(24 * gpu.multiprocessors * columns, items * tiles * points)
    run = FILTER_STEP * ceil_div(spectra, FILTER_STEP * runs)
    constants: dict[str, int | str] = {
        "Sample": SAMPLE_TYPES[samples.dtype.name],
        "REAL": real,
        "POINTS": points,
        "TAPS": len(taps),
        "INPUTS": inputs,
        "SPECTRA": spectra,
        "TAIL": tail_length,
        "LENGTH": length,
        "TIME_STRIDE": time_stride,
        "TAIL_INPUT_STRIDE": input_strides[0],
        "INPUT_STRIDE": input_strides[1],
        "LANES": lanes,
        "COLUMNS": columns,
        "RUN": run,
        "STEP": FILTER_STEP,
        "RESIDENT": 2 if len(taps) <= 16 else 1,
    }
    blocks = tiles * ceil_div(ceil_div(spectra, run) * points, columns)
    kernel = Kernel("pfb_filter.cu", constants, blocks=blocks, threads=lanes * columns)
    result = jax.ShapeDtypeStruct((spectra, inputs, points), jnp.complex64)
    return launch(gpu, kernel, (tail, samples, taps, offsets), result)


def _transform(
    gpu: Gpu, items: int, constants: dict[str, int | str], points: int, rows: int, voltage_bytes: int
) -> Kernel | None:
    """The kernel with the FFT inside, if the length is one of its own and a tile fits in shared memory."""
    if points not in FUSED_POINTS:
        return None
    threads = max(256, points // 16)
    teams, resident = 16 * threads // points, 512 // threads
    buffers, pitch = 17 * threads * 8, points + 2

    # A tile wants a sector of each channel. It shrinks to let blocks share a multiprocessor, and to fill the GPU.
    tile_rows = max(teams, SECTOR_BYTES // voltage_bytes)
    while tile_rows > teams and (
        resident * (buffers + tile_rows * pitch * voltage_bytes + 1024) > gpu.shared_bytes
        or items * rows < tile_rows * resident * gpu.multiprocessors
    ):
        tile_rows //= 2
    shared_bytes = buffers + tile_rows * pitch * voltage_bytes
    if shared_bytes > gpu.shared_bytes:
        return None
    plan = {
        "THREADS": threads,
        "RESIDENT": resident,
        "TILE_ROWS": tile_rows,
        "PIECE_ROWS": min(tile_rows, 16 // voltage_bytes, rows & -rows),
        "PITCH": pitch,
        "COUNTS": ceil_div(points, 16 * 32),
    }
    blocks = ceil_div(rows, tile_rows)
    return Kernel("pfb_transform.cu", constants | plan, blocks=blocks, threads=threads, shared_bytes=shared_bytes)


def _finish(constants: dict[str, int | str], points: int, rows: int) -> Kernel:
    tile_rows, bin_tiles = 64, ceil_div(points // 2 + 1, 32)
    plan = {"TILE_ROWS": tile_rows, "COUNTS": bin_tiles}
    return Kernel("pfb_finish.cu", constants | plan, blocks=bin_tiles * ceil_div(rows, tile_rows), threads=256)
