"""Tile plans for the polyphase filter bank: the FIR, then the FFT with all that follows it."""

import jax
import jax.numpy as jnp

from . import Gpu, Kernel, Unsupported, ceil_div, launch

MAX_TAPS = 32  # A thread keeps four registers for each.
FILTER_THREADS = 256
FILTER_STEP = 8
FILTER_LANES = 16
FILTER_BLOCKS = 24  # For each multiprocessor.
FUSED_POINTS = tuple(2**n for n in range(5, 14))
TRANSFORM_RUN = 16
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
    fused = _transform(gpu, items, constants, points, rows)
    kernel = fused or _finish(constants, points, rows)
    results = (
        jax.ShapeDtypeStruct((rows, points) if fused else (points, rows), jnp.uint16 if quantized else jnp.complex64),
        jax.ShapeDtypeStruct((spectra, inputs, kernel.constants["COUNTS"] if quantized else 1), jnp.int32),
    )
    operands = (filtered if fused else jnp.fft.fft(filtered), gains, valid, seeds)
    voltages, clipped = launch(gpu, kernel, operands, results)
    voltages = (voltages.T if fused else voltages).reshape(points, spectra, inputs)
    if not quantized:
        return voltages
    return jax.lax.bitcast_convert_type(voltages, jnp.int8), clipped.sum(-1, dtype=jnp.int32)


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
    head = jnp.concatenate([tail[:-1], samples[: max(FILTER_STEP, len(taps)) * taps.shape[1] if tail_length else 1]])
    head_length = len(head)
    if delayed:
        # Inputs that are read at different times share no sectors, so each gets its own row first.
        head, samples = head.swapaxes(0, 1), samples.swapaxes(0, 1)
        lanes, time_stride, input_strides = 1, parts, (parts * head_length, parts * length)
    else:
        lanes = ceil_div(inputs, ceil_div(inputs, FILTER_LANES))
        time_stride, input_strides = parts * inputs, (parts, parts)
    columns = FILTER_THREADS // lanes // 8 * 8

    # Each run of spectra loads the filter's length again, so runs are only as short as filling the GPU needs.
    tiles = ceil_div(inputs, lanes)
    runs = ceil_div(FILTER_BLOCKS * gpu.multiprocessors * columns, items * tiles * points)
    run = FILTER_STEP * ceil_div(spectra, FILTER_STEP * runs)
    constants: dict[str, int | str] = {
        "Sample": SAMPLE_TYPES[samples.dtype.name],
        "REAL": real,
        "POINTS": points,
        "TAPS": len(taps),
        "INPUTS": inputs,
        "SPECTRA": spectra,
        "TAIL": tail_length,
        "HEAD": head_length,
        "LENGTH": length,
        "TIME_STRIDE": time_stride,
        "HEAD_INPUT_STRIDE": input_strides[0],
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
    return launch(gpu, kernel, (head, samples, taps, offsets), result)


def _transform(gpu: Gpu, items: int, constants: dict[str, int | str], points: int, rows: int) -> Kernel | None:
    """The kernel with the FFT inside, if the length is one of its own and fits in shared memory."""
    threads = max(256, points // 16)
    shared_bytes = threads * (17 * 8 + 16 * 2)  # A thread's points with their padding, and its pairs of bytes.
    if points not in FUSED_POINTS or shared_bytes > gpu.shared_bytes:
        return None
    teams = 16 * threads // points
    run = min(TRANSFORM_RUN, ceil_div(items * rows, 8 * gpu.multiprocessors * teams), ceil_div(rows, teams))
    plan = {"THREADS": threads, "RESIDENT": 512 // threads, "RUN": run, "COUNTS": ceil_div(points, 16 * 32)}
    blocks = ceil_div(rows, teams * run)
    return Kernel("pfb_transform.cu", constants | plan, blocks=blocks, threads=threads, shared_bytes=shared_bytes)


def _finish(constants: dict[str, int | str], points: int, rows: int) -> Kernel:
    tile_rows, bin_tiles = 64, ceil_div(points // 2 + 1, 32)
    plan = {"TILE_ROWS": tile_rows, "COUNTS": bin_tiles}
    return Kernel("pfb_finish.cu", constants | plan, blocks=bin_tiles * ceil_div(rows, tile_rows), threads=256)
