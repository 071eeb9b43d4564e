"""The manual's links lead somewhere, it names every setting, and its examples run.

Examples that need a server, a plugin or a cluster are run beside the tests of those.
"""

import re
from pathlib import Path

import pytest
from PIL import Image

from octavo.config.router import RouterSettings
from octavo.config.server import ServerSettings

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")]


def anchors(page):
    titles = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    links = [
        (page, *link)
        for page in PAGES
        for link in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text())
    ]
    assert len(links) > 100
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, path, anchor)


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


def test_every_setting_is_named():
    manual = "".join(page.read_text() for page in PAGES).replace("-", "_")
    assert [
        name for name in ServerSettings.model_fields | RouterSettings.model_fields if name not in manual
    ] == []


@pytest.mark.parametrize("page", ["tools", "structured-output", "embeddings", "images"])
def test_a_pages_first_example_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (64, 64), "red").save("photo.jpg")
    exec(re.search(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)[1], {})
