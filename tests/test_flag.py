"""The recipe of docs/flag.md, at FLAG's sizes, against a plain loop over FLAG's own layout."""

import functools
import re
from pathlib import Path
from unittest import mock

import numpy as np

import jaxdsp
from support import assert_close, complex64

BINS, SAMPLES, ELEMENTS, BEAMS, WINDOW = 25, 4000, 38, 7, 40


def plain_loop(data, weights):
    products = np.empty((BINS, BEAMS, SAMPLES // WINDOW, 4))
    for f, b, s in np.ndindex(products.shape[:3]):
        window = data[s * WINDOW : (s + 1) * WINDOW, f].astype(complex)
        x, y = window @ weights[b, f].conj(), window @ weights[BEAMS + b, f].conj()
        xx, yy, xy = np.vdot(x, x), np.vdot(y, y), np.vdot(y, x)
        products[f, b, s] = xx.real, yy.real, xy.real, xy.imag
    return products / WINDOW


@functools.cache
def observation():
    rng = np.random.default_rng(0)
    data, weights = complex64(rng, SAMPLES, BINS, ELEMENTS), complex64(rng, 2 * BEAMS, BINS, ELEMENTS)
    return data, weights, plain_loop(data, weights)


def test_the_documented_recipe(implementation):
    page, recipe = (Path(__file__).parents[1] / "docs/flag.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], recipe)
    data, weights, expected = observation()
    named = functools.partial(jaxdsp.beamform_coherency, implementation=implementation)
    with mock.patch.object(jaxdsp, "beamform_coherency", named):
        assert_close(recipe["flag_beamformer"](data, weights), expected, 2e-6)
