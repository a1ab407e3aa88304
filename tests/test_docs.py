"""The Python in the README and the docs runs. A page's blocks run in order, in one namespace and an empty folder."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for number, code in enumerate(blocks(page), 1):
        try:
            exec(compile(code, f"{page.name}, block {number}", "exec"), namespace)
        except ModuleNotFoundError as error:
            if not re.search("flax|optax|orbax|pyuvdata|baseband|matplotlib", str(error)):
                raise
            pytest.skip(str(error))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("module", ["jaxdsp", "jaxdsp.io", "jaxdsp.nn"])
def test_the_api_page_lists_every_public_name(module):
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in pytest.importorskip(module, exc_type=ImportError).__all__ if f"`{name}`" not in page] == []
