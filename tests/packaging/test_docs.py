"""The README and docs/ point only at things that exist, and so does the source that names them."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DOCS = sorted((ROOT / "docs").glob("*.md"))
SOURCE_FOLDERS = (
    ".ci backends bench check checkpoint cli common core cross debian examples include python "
    "scripts tests"
)

each_page = pytest.mark.parametrize("page", [ROOT / "README.md", *DOCS], ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def links(page):
    return [link for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, origin):
    path, _, anchor = link.partition("#")
    target = origin.parent / path if path else origin
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_links_and_anchors_exist(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


def test_readme_lists_every_page():
    listed = {ROOT / link for link in links(ROOT / "README.md")}
    assert [page.name for page in DOCS if page not in listed] == []


def test_pages_named_in_the_source_exist():
    named = {
        (str(path.relative_to(ROOT)), link.decode())
        for folder in SOURCE_FOLDERS.split()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
        for link in re.findall(rb"docs/[\w-]+\.md(?:#[\w-]+)?", path.read_bytes())
    }
    assert named
    assert [(path, link) for path, link in named if not resolves(link, ROOT / "README.md")] == []
