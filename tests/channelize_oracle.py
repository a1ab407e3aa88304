"""The filter bank in float64, one input and one spectrum at a time."""

import numpy as np


def random_samples(rng, shape, dtype, real):
    if np.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)
        return rng.integers(limits.min, limits.max + 1, shape if real else (*shape, 2), dtype)
    return (rng.normal(size=shape) + (0 if real else 1j * rng.normal(size=shape))).astype(dtype)


def spectra(samples, taps, *, real, delays=0.0, max_delay=0, phases=0.0, gains=1.0, valid=True):
    """Complex voltages `(channel, time, pol, antenna)`, and which of them are valid."""
    x = samples[..., 0] + 1j * samples[..., 1] if samples.ndim == 4 else samples.astype(complex)
    (count, frame), paths = taps.shape, x.shape[1:]
    bins = np.arange(frame // 2) if real else np.arange(frame) - frame // 2
    times = max(0, (len(x) - max_delay) // frame - count + 1)
    delays, phases, valid = (
        np.broadcast_to(delays, paths),
        np.broadcast_to(phases, paths),
        np.broadcast_to(valid, x.shape),
    )
    out, good = np.zeros((len(bins), times, *paths), complex), np.zeros((times, *paths), bool)
    for s, p, a in np.ndindex(good.shape):
        whole = round(float(delays[p, a]))
        window = slice(s * frame + whole, (s + count) * frame + whole)
        if window.start >= 0 and valid[window, p, a].all():
            folded = (x[window, p, a].reshape(count, frame) * taps).sum(0)
            turn = 2 * np.pi * bins / frame * (delays[p, a] - whole) + phases[p, a]
            out[:, s, p, a], good[s, p, a] = np.fft.fft(folded)[bins] * np.exp(1j * turn), True
    return out * np.broadcast_to(gains, (len(bins), *paths))[:, None], good
