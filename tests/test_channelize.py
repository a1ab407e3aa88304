import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from channelize_oracle import random_samples, spectra

import jaxdsp
from support import as_complex, assert_close, complex64, small_gpu

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def channelize(implementation):
    if implementation not in ("reference", "cuda"):
        pytest.skip("the filter bank has a reference and one set of kernels")
    return functools.partial(jaxdsp.channelize, implementation=implementation)


def in_pieces(channelize, samples, taps, cuts, valid=None, **options):
    """Voltages, their validity and the last state, from a stream that is cut at these times."""
    state, voltages, flags = None, [], []
    for piece in itertools.starmap(slice, itertools.pairwise([0, *cuts, len(samples)])):
        mask = valid if valid is None or len(valid) == 1 else valid[piece]
        out, state, good = channelize(samples[piece], taps, state, valid=mask, return_valid=True, **options)
        voltages.append(out)
        flags.append(good[0])
    return np.concatenate(voltages, 1), np.concatenate(flags), state


# FFTs of one to four passes, even and odd, and lengths that XLA transforms. Inputs and spectra do not fill their tiles.
@pytest.mark.ragged
@pytest.mark.parametrize(
    ("frame", "count", "times", "paths", "dtype", "real", "max_delay"),
    [
        (8192, 16, 3, (2, 2), np.int8, True, 0),
        (64, 4, 21, (2, 9), np.int16, True, 70),
        (1024, 3, 9, (1, 3), np.int8, False, 0),
        (2048, 1, 2, (1, 1), np.complex64, False, 3),
        (100, 5, 11, (2, 19), np.float32, True, 0),
        (68, 5, 11, (2, 19), np.int8, True, 0),
        (33, 2, 40, (1, 2), np.int8, False, 5),
        pytest.param(8192, 2, 5, (2, 1), np.int8, False, 0, marks=pytest.mark.gpu),
        pytest.param(8000, 3, 5, (1, 7), np.int8, True, 0, marks=pytest.mark.gpu),
        pytest.param(14 * 11 * 13, 20, 9, (1, 2), np.int8, False, 9, marks=pytest.mark.gpu),
        pytest.param(65536, 2, 5, (2, 1), np.int8, True, 0, marks=pytest.mark.gpu),
        pytest.param(2, 32, 300, (1, 3), np.int8, True, 0, marks=pytest.mark.gpu),
        pytest.param(512, 8, 700, (2, 24), np.int8, True, 0, marks=pytest.mark.gpu),
    ],
)
def test_spectra_and_their_requantisation(channelize, rng, frame, count, times, paths, dtype, real, max_delay):
    samples = random_samples(rng, ((times + count - 1) * frame + max_delay + 1, *paths), dtype, real)
    taps = rng.standard_normal((count, frame), np.float32)
    gains = complex64(rng, frame // 2 if real else frame, *paths) * float(50 / samples.std() / np.sqrt(taps.size))
    delays, phases = rng.uniform(-max_delay, max_delay, paths), rng.uniform(-3, 3, paths)
    options = {"real": real, "delays": delays, "max_delay": max_delay, "phases": phases, "gains": gains}
    expected, good = spectra(samples, taps, **options)
    voltages, _, valid = channelize(samples, taps, return_valid=True, **options)
    assert_close((voltages, valid[0]), (expected, good), 1e-6)

    voltages, state = channelize(samples, taps, dtype=np.int8, **options)
    parts = np.stack([expected.real, expected.imag], -1)
    assert abs(voltages - parts.clip(-127, 127)).max() <= 0.501
    surely, perhaps = ((abs(parts).max(-1) > limit).sum((0, 1)) for limit in (127.501, 127.499))
    assert surely.sum() > 0
    assert (surely <= state.clipped).all() and (state.clipped <= perhaps).all()


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("frame", "count", "times", "paths", "dtype", "real", "max_delay"),
    [
        (64, 4, 21, (2, 9), np.float32, True, 0),
        (33, 11, 10, (1, 3), np.complex64, False, 5),
        pytest.param(68, 19, 11, (2, 19), np.int8, True, 0, marks=pytest.mark.gpu),
        pytest.param(600, 3, 9, (1, 5), np.int16, True, 700, marks=pytest.mark.gpu),
        pytest.param(2048, 16, 5, (2, 1), np.int8, False, 0, marks=pytest.mark.gpu),
        pytest.param(2, 1, 300, (1, 1), np.float32, True, 0, marks=pytest.mark.gpu),
    ],
)
def test_gradients_across_a_cut(channelize, rng, frame, count, times, paths, dtype, real, max_delay):
    """Spectra are linear in each operand, so the oracle gives a gradient's sum along any direction."""
    samples = random_samples(rng, ((times + count - 1) * frame + max_delay + 1, *paths), dtype, real)
    channels, cut = frame // 2 if real else frame, (count + 1) * frame + max_delay + 1
    operands = {"taps": rng.standard_normal((count, frame), np.float32), "gains": complex64(rng, channels, *paths)}
    fixed = {"real": real, "delays": rng.uniform(-max_delay, max_delay, paths), "max_delay": max_delay}
    (operands if samples.dtype.kind in "fc" else fixed)["samples"] = samples
    cotangent = complex64(rng, channels, times, *paths)

    def loss(operands):
        options = operands | fixed
        stream = options.pop("samples")
        first, state = channelize(stream[:cut], **options)
        later, _ = channelize(stream[cut:], state=state, **options)
        return (jnp.concatenate([first, later], 1) * cotangent).real.sum()

    for name, gradient in jax.jit(jax.grad(loss))(operands).items():
        for _ in range(3):
            direction = random_samples(rng, gradient.shape, gradient.dtype, gradient.dtype.kind == "f")
            terms = spectra(**operands | fixed | {name: direction})[0] * cotangent
            error = (np.asarray(gradient, complex) * direction).real.sum() - terms.real.sum()
            assert abs(error) < 2e-6 * np.linalg.norm(terms)


def test_however_a_stream_is_cut_its_spectra_are_the_same(channelize, rng):
    samples, taps = random_samples(rng, (1000, 2, 2), np.int8, True), jaxdsp.filter_taps(4, 64)
    options = {"real": True, "delays": rng.uniform(-9, 9, (2, 2)), "dtype": np.int8, "dither": jax.random.key(1)}
    whole, *others = (in_pieces(channelize, samples, taps, cuts, **options) for cuts in ([], [500], [1, 1]))
    assert whole[0].shape == (32, 12, 2, 2, 2) and whole[2].clipped.sum() > 0
    for other in others:
        assert_close(other, whole)


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize(("frame", "max_delay"), [(512, 0), (512, 5000), (500, 0), (514, 0)])
def test_long_runs_of_spectra_pass_from_the_tail_to_the_new_samples(rng, frame, max_delay):
    samples, taps = random_samples(rng, (120 * 512, 1, 5), np.int8, True), jaxdsp.filter_taps(16, frame)
    options = {"real": True, "delays": rng.uniform(-max_delay, max_delay, 5), "max_delay": max_delay}
    with small_gpu(1):
        voltages, _, _ = in_pieces(jaxdsp.channelize, samples, taps, [40 * 512 + 77], implementation="cuda", **options)
    assert_close(voltages, spectra(samples, taps, **options)[0], 1e-6)


def test_an_impulse_keeps_its_place(channelize):
    samples, taps = np.zeros((320, 1, 1), np.complex64), np.arange(1, 129, dtype=np.float32).reshape(4, 32)
    samples[5 * 32 + 7] = 1
    for cuts in ([], [167]):
        voltages, _, _ = in_pieces(channelize, samples, taps, cuts)
        assert_close(abs(voltages[:, :, 0, 0]), np.tile([0, 0, *taps[::-1, 7], 0], (32, 1)), 1e-6)


@pytest.mark.parametrize(("real", "cycles", "channel"), [(True, 5, 5), (False, 5, 37), (False, -5, 27)])
def test_a_late_tone_is_in_its_channel_and_back_in_phase(real, cycles, channel):
    delays = np.array([0, 3.3, -40.7])
    tone = np.exp(2j * np.pi * cycles / 64 * (np.arange(640)[:, None, None] - delays))
    voltages, _ = jaxdsp.channelize(tone.real if real else tone, jaxdsp.filter_taps(4, 64), real=real, delays=delays)
    last = np.asarray(voltages)[:, -1, 0]
    assert (abs(last).argmax(0) == channel).all()
    np.testing.assert_allclose(last[channel], last[channel, 0], rtol=1e-3)


def test_a_missing_block_is_counted_and_later_samples_keep_their_times(channelize, rng):
    samples, taps = random_samples(rng, (960, 1, 3), np.complex64, False), jaxdsp.filter_taps(3, 32)
    delays, valid = np.array([0, 17.25, 40]), np.ones((960, 1, 1), bool)
    valid[320:384] = False
    unbroken, _ = spectra(samples, taps, real=False, delays=delays, max_delay=40)
    _, expected = spectra(samples, taps, real=False, delays=delays, max_delay=40, valid=valid)
    voltages, good, _ = in_pieces(channelize, np.where(valid, samples, np.nan), taps, [320, 384], valid, delays=delays)
    assert (~expected).sum((0, 1)).tolist() == [4, 5, 5]
    assert_close((voltages, good), (unbroken * expected, expected), 1e-6)
    counts = jaxdsp.accumulate(None, voltages, good).counts
    assert_close(counts[0, 0, :, 0], expected[:, 0].T.astype(int) @ expected[:, 0])


def test_a_flagged_nan_stays_out_of_the_gradients(rng):
    samples, valid = random_samples(rng, (64, 1, 2), np.float32, True), np.arange(64)[:, None, None] != 20

    def power(taps, samples):
        voltages, _ = jaxdsp.channelize(samples, taps, real=True, valid=valid)
        return (voltages * voltages.conj()).real.sum()

    gradient = functools.partial(jax.jit(jax.grad(power)), jaxdsp.filter_taps(2, 8))
    expected = gradient(samples)
    assert np.isfinite(expected).all() and expected.any()
    assert_close(gradient(np.where(valid, samples, np.float32("nan"))), expected)


def test_a_flagged_full_scale_input_counts_no_clipping(channelize):
    samples, taps = np.full((256, 1, 2), 127, np.int8), np.ones((2, 64), np.float32)
    voltages, good, state = in_pieces(
        channelize, samples, taps, [], np.array([[[True, False]]]), real=True, dtype="int8"
    )
    assert state.clipped.tolist() == [[3, 0]]
    assert good.sum(0).tolist() == [[3, 0]] and not voltages[:, :, :, 1].any()


def test_dither_keeps_the_power_of_a_tone_below_one_step(channelize):
    samples, taps = np.full((32 * 8192, 1, 2), (0.3 + 0j) / 32, np.complex64), np.ones((1, 32), np.float32)
    assert not channelize(samples, taps, dtype=np.int8)[0].any()
    voltages = as_complex(channelize(samples, taps, dtype=np.int8, dither=jax.random.key(0))[0])[:, :, 0]
    # Each input has its own noise, so the tone's power is what they share. The limits are four standard errors.
    assert abs((voltages[16, :, 0] * voltages[16, :, 1].conj()).mean() - 0.3**2) < 0.013
    assert abs(voltages[16].mean() - 0.3) < 0.015


@pytest.mark.gpu
@pytest.mark.parametrize("frame", [64, 68])
def test_the_kernels_dither_as_the_reference_does(rng, frame):
    samples, taps = random_samples(rng, (20 * frame, 2, 3), np.int8, True), jaxdsp.filter_taps(4, frame)
    call = functools.partial(jaxdsp.channelize, samples, taps, real=True, dtype=np.int8, dither=jax.random.key(2))
    assert (call(implementation="cuda")[0] != call(implementation="reference")[0]).mean() < 1e-3


def test_scan_with_traced_delays_and_batch_axes(channelize, rng):
    samples, taps = random_samples(rng, (2, 512, 1, 2), np.complex64, False), jaxdsp.filter_taps(2, 32)
    delays = np.float32([[[1.5, -2.25]], [[0.0, 9.0]]])

    @jax.jit
    def run(delays):
        first, state = channelize(samples[:, :128], taps, delays=delays, max_delay=4)
        pieces = samples[:, 128:].reshape(2, 3, 128, 1, 2).swapaxes(0, 1)
        _, later = jax.lax.scan(lambda state, x: channelize(x, taps, state, delays=delays)[::-1], state, pieces)
        return jnp.concatenate([first, *later], 2)

    within = np.array([[[True, True]], [[True, False]]])
    expected = [
        spectra(x, taps, real=False, delays=d * ok, max_delay=4, valid=ok)[0]
        for x, d, ok in zip(samples, delays, within, strict=True)
    ]
    assert_close(run(delays), np.stack(expected), 1e-6)


def test_double_precision_is_kept(rng):
    samples, taps = rng.standard_normal((200, 1, 2)), rng.standard_normal((3, 20))
    with jax.enable_x64(True):
        voltages, _ = jaxdsp.channelize(samples, taps, real=True, delays=1.3)
    assert_close(voltages, spectra(samples, taps, real=True, delays=1.3, max_delay=1)[0], 1e-13)


def test_filter_taps_keep_noise_power_and_isolate_channels():
    taps = jaxdsp.filter_taps(16, 32)
    response = abs(np.fft.fft(taps.ravel(), 32 * 64))
    assert (taps**2).sum() == pytest.approx(1)
    assert response[32] / response[0] == pytest.approx(0.5, abs=0.01)
    assert response[64:1024].max() / response[0] < 1e-3


@pytest.mark.large
def test_more_than_two_to_the_31_samples(rng):
    frames = 2**31 // (8192 * 128) + 9
    piece, taps = random_samples(rng, (3 * 8192, 2, 64), np.int8, True), jaxdsp.filter_taps(4, 8192)
    samples = jax.jit(lambda x: jnp.tile(x, (frames // 3 + 1, 1, 1))[: frames * 8192])(piece)
    voltages, _ = jaxdsp.channelize(samples, taps, real=True, gains=0.3, dtype=np.int8, implementation="cuda")
    expected = 0.3 * spectra(np.asarray(samples[-5 * 8192 :]), taps, real=True)[0]
    assert abs(as_complex(voltages[:, -2:]) - expected).max() < 0.71


SAMPLES, TAPS = np.zeros((64, 2, 3), np.complex64), np.ones((2, 8), np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"samples": np.zeros((64, 2, 3, 2), np.int16)}, TypeError, "samples has dtype int16"),
        ({"samples": np.zeros((64, 2, 3), np.uint8), "real": True}, TypeError, "samples has dtype uint8"),
        ({"samples": np.zeros((64, 3), np.int8), "real": True}, ValueError, r"samples has shape \(64, 3\)"),
        ({"samples": SAMPLES.real, "real": True, "taps": TAPS[:, :7]}, ValueError, "even frame"),
        ({"taps": TAPS[0]}, ValueError, r"taps has shape \(8,\)"),
        ({"taps": TAPS + 0j}, TypeError, "taps has dtype complex64"),
        ({"delays": np.zeros(2)}, ValueError, r"delays has shape \(2,\)"),
        ({"delays": 5.0, "max_delay": 4}, ValueError, "delays reach 5 samples"),
        ({"delays": np.nan}, ValueError, "delays reach nan"),
        ({"gains": np.ones((7, 1, 1))}, ValueError, r"gains has shape \(7, 1, 1\)"),
        ({"valid": np.ones((64, 1, 1))}, TypeError, "valid has dtype float32"),
        ({"dtype": np.int16}, TypeError, "dtype is int16"),
        ({"dither": np.zeros(2, np.uint32)}, ValueError, "dither needs int8"),
        ({"dither": True, "dtype": np.int8}, TypeError, "dither is True"),
        ({"state": SAMPLES}, TypeError, "state is a ndarray"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        jaxdsp.channelize(**{"samples": SAMPLES, "taps": TAPS} | arguments)


def test_a_state_from_another_stream_and_unbounded_traced_delays_are_refused():
    _, state = jaxdsp.channelize(SAMPLES, TAPS)
    with pytest.raises(ValueError, match="may differ only in time"):
        jaxdsp.channelize(SAMPLES[:, :1], TAPS, state)
    with pytest.raises(ValueError, match="traced delays need"):
        jax.jit(lambda delays: jaxdsp.channelize(SAMPLES, TAPS, delays=delays))(1.0)
