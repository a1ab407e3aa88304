from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxdsp.io import _staging
from support import assert_close, int8


def test_arrays_outlive_the_reuse_of_their_buffer_and_gaps_are_zero(rng, monkeypatch):
    monkeypatch.setattr(_staging, "PART_BYTES", 16)
    whole, other = int8(rng, 2, 1, 9, 10, 2)
    early, late = np.s_[:, :, :3], np.s_[:, :, 5:]
    with ThreadPoolExecutor(3) as copiers:
        staging = _staging.Staging(copiers)
        first = staging.put([(np.s_[:,], whole)], whole.shape, jax.devices()[0])
        second = staging.put([(early, other[early]), (late, other[late])], whole.shape, jax.devices()[0])
    other[:, :, 3:5] = 0
    assert_close((first, second), (whole, other))
