import itertools

import jax
import numpy as np
import pytest

import jaxdsp
from jaxdsp._wide import Wide
from operations.streams import flagged_sums
from support import as_complex, assert_close, complex64, int8


def test_however_a_stream_is_cut_its_visibilities_are_identical(implementation, rng):
    voltages, valid = int8(rng, 2, 300, 2, 3, 2), rng.random((300, 1, 3)) < 0.8
    sums, counts = flagged_sums(voltages, np.broadcast_to(valid, (2, 300, 2, 3)))
    for cuts in ([], [100, 200], [0, 100]):
        state = None
        for piece in itertools.starmap(slice, itertools.pairwise([0, *cuts, 300])):
            state = jaxdsp.accumulate(state, voltages[:, piece], valid[piece], implementation=implementation)
        assert_close((state.visibilities, state.counts), (sums, counts))
        assert_close((as_complex(state.exact()[0]), state.exact()[1]), (sums, counts))
        assert_close(state.mean, sums / counts, 2e-7)


@pytest.mark.parametrize("shape", [(), (3,), (2, 1), (40, 1, 1), (2, 1, 1, 3), (2, 40, 2, 3)])
def test_masks_that_broadcast(rng, shape):
    voltages, valid = int8(rng, 2, 40, 2, 3, 2), np.asarray(rng.random(shape) < 0.7)
    state = jaxdsp.accumulate(None, voltages, valid)
    assert_close((state.visibilities, state.counts), flagged_sums(voltages, np.broadcast_to(valid, (2, 40, 2, 3))))


def test_a_sample_both_lost_and_flagged_is_left_out_once():
    received, unflagged = np.ones((10, 1, 1), bool), np.ones((10, 1, 2), bool)
    received[2:5], unflagged[4:7, 0, 1] = False, False
    state = jaxdsp.accumulate(None, np.ones((10, 1, 2, 2), np.int8), received & unflagged)
    assert state.counts[0, :, 0].tolist() == [[7, 5], [5, 5]]
    assert (state.mean == 2).all()


def test_a_million_samples_of_the_most_negative_value_under_scan():
    pieces = np.full((5, 200_001, 1, 1, 2), -128, np.int8)
    step = lambda state, piece: (jaxdsp.accumulate(state, piece), None)  # noqa: E731
    state, _ = jax.lax.scan(step, jaxdsp.Accumulator.zeros_like(pieces[0]), pieces)
    sums, counts = state.exact()
    assert (sums.ravel().tolist(), counts.item()) == ([32768 * 1_000_005, 0], 1_000_005)


def test_a_long_call_is_exact_and_counts_each_baseline(implementation, rng):
    voltages, valid = int8(rng, 2, 70_001, 1, 2, 2), rng.random((70_001, 1, 2)) < 0.99
    voltages[0, :, 0] = (-128, -128), (127, 127)  # Their product's sum is below -2^31.
    sums, counts = jaxdsp.accumulate(None, voltages, valid, implementation=implementation).exact()
    assert_close((as_complex(sums), counts), flagged_sums(voltages, np.broadcast_to(valid, voltages.shape[:-1])))
    assert sums.min() < -(2**31)


def test_counts_pass_two_to_the_32():
    voltages = np.ones((5, 1, 1, 2), np.int8)
    empty = jaxdsp.Accumulator.zeros_like(voltages)
    nearly = Wide(empty.samples.high, empty.samples.low + np.uint32(2**32 - 2))
    assert jaxdsp.accumulate(jaxdsp.Accumulator(empty.sums, nearly), voltages).exact()[1].item() == 2**32 + 3


def test_complex_sums_do_not_drift_and_flagged_nans_stay_out(rng):
    voltages, valid = complex64(rng, 2, 1, 2), np.array([True, False])[:, None, None]
    expected = 100_000 * flagged_sums(voltages[:1], valid[:1])[0]
    voltages[1] = np.nan
    step = lambda _, state: jaxdsp.accumulate(state, voltages, valid)  # noqa: E731
    assert_close(
        jax.lax.fori_loop(0, 100_000, step, jaxdsp.Accumulator.zeros_like(voltages)).visibilities, expected, 2e-7
    )


def test_bad_input():
    voltages = np.zeros((4, 2, 3, 2), np.int8)
    state = jaxdsp.accumulate(None, voltages)
    with pytest.raises(ValueError, match=r"voltages is int8 \(4, 1, 3, 2\), but the state needs"):
        jaxdsp.accumulate(state, voltages[:, :1])
    with pytest.raises(ValueError, match=r"valid has shape \(4,\)"):
        jaxdsp.accumulate(state, voltages, np.ones(4, bool))
    with pytest.raises(TypeError, match="voltages has dtype uint8"):
        jaxdsp.accumulate(None, voltages.view(np.uint8))


def test_unpack_4bit():
    parts = np.array(list(itertools.product(range(-8, 8), repeat=2)))
    packed = (parts[:, 0] % 16 * 16 + parts[:, 1] % 16).astype(np.uint8)
    assert_close(jaxdsp.unpack_4bit(packed), parts)
    assert_close(jaxdsp.unpack_4bit(packed.view(np.int8), real_first=False), parts[:, ::-1])
    with pytest.raises(TypeError, match="packed has dtype int16"):
        jaxdsp.unpack_4bit(packed.astype(np.int16))
