"""The code in the README and the docs runs. A page's blocks run in order, in a folder that holds a recording."""

import re
import shlex
from pathlib import Path

import jax
import pytest
from recordings import write_guppi

from jaxdsp import cli
from support import int8

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def folder(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    write_guppi(tmp_path / "scan.0000.raw", int8(rng, 8 * jax.device_count(), 2048, 2, 2, 2), 1024)
    return tmp_path


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_code_runs(page, folder):
    namespace = {}
    for number, code in enumerate(blocks(page), 1):
        try:
            exec(compile(code, f"{page.name}, block {number}", "exec"), namespace)
        except ModuleNotFoundError as error:
            if not re.search("flax|optax|orbax|pyuvdata|baseband|matplotlib", str(error)):
                raise
            pytest.skip(str(error))


def test_commands_run(folder):
    pytest.importorskip("pyuvdata")
    page = ROOT / "docs/commands.md"
    (folder / "array.csv").write_text(blocks(page, "csv")[0])
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        assert cli.main(shlex.split(line)[1:]) == 0
    assert {path.name for path in folder.iterdir()} >= {"scan.npz", "scan.uvh5", "beam_000.fil", "beam_001.fil"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("module", ["jaxdsp", "jaxdsp.io", "jaxdsp.nn"])
def test_the_api_page_lists_every_public_name(module):
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in pytest.importorskip(module, exc_type=ImportError).__all__ if f"`{name}`" not in page] == []
