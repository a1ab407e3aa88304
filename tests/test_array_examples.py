"""The examples on arrays of antennas run, find what they should, and draw it."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("matplotlib", reason="needs the `plot` extra")


def load(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


@pytest.fixture
def picture(tmp_path):
    path = tmp_path / "picture.png"
    yield str(path)
    assert path.read_bytes().startswith(b"\x89PNG")


def test_both_images_of_the_simulated_sky_hold_every_source(picture):
    example = load("image_sky")
    observation = example["simulate"](channels=4, samples=128)
    images = example["image"](observation, 41)  # The sources lie on its pixels.
    example["draw"](images, observation, picture)
    np.testing.assert_allclose(images[0], images[1], rtol=5e-3)
    sources = {20 + 41 * 20 + round(20 * east) + 41 * round(20 * north) for east, north, _ in observation["source_enu"]}
    assert set(np.argsort(np.nan_to_num(images[0]), axis=None)[-4:]) == sources


def test_the_recording_shows_the_sun(data, picture, capsys):
    load("image_sky")["main"]([str(data / "lwana_sun.npz"), "--pixels", "33", "--output", picture])
    degrees = re.findall(r"([\d.]+) degrees from Sun", capsys.readouterr().out)
    assert len(degrees) == 2
    assert max(map(float, degrees)) < 2


def test_gains_are_recovered(picture):
    assert load("calibrate_gains")["main"](["--output", picture]) < 0.05


def test_mvdr_keeps_the_target_and_nulls_the_interferer(picture):
    steered, mvdr = load("null_interferer")["main"](["--output", picture])
    assert (steered[0], mvdr[0]) == pytest.approx((0, 0), abs=1e-3)
    assert mvdr[1] < steered[1] - 40
