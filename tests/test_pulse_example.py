import runpy
from pathlib import Path

import pytest


def test_raw_voltages_become_an_image_and_a_dispersed_pulse(tmp_path, capsys):
    pytest.importorskip("matplotlib", reason="needs the plot extra")
    example = runpy.run_path(Path(__file__).parents[1] / "examples" / "pulse_and_image.py")
    example["main"](["--output", str(tmp_path / "figure.png")])
    printed = capsys.readouterr().out
    assert "pulsar is at east 0.30, north -0.25" in printed and "galaxy is at east -0.35, north 0.20" in printed
    assert float(printed.partition("peaks at 12 ms with S/N ")[2].split()[0]) > 100
    assert (tmp_path / "figure.png").stat().st_size
