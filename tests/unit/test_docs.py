"""The manual agrees with the repository: its links, its paths, its figures and its lists of names."""

import itertools
import re
from pathlib import Path

import pytest

import jitgemm
from jitgemm.bench.suites import suites
from jitgemm.kernels import EVERY_FAMILY
from jitgemm.spec.epilogues import EPILOGUES
from jitgemm.spec.formats import FORMATS
from jitgemm.spec.request import FIELDS, flag_of
from jitgemm.spec.target import CARDS
from tools import write_figure_tables

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
REPOSITORY_PATH = re.compile(r"(?<![\w/.~$-])(?:jitgemm|templates|tests|tools|examples|docs|cache|\.ci)/[\w./*-]*")


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"^```.*?^```", "", read(page), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page)))


def test_links_and_anchors_resolve():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in links(page):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_paths_that_pages_name_exist():
    named = {(page.name, path.rstrip("./")) for page in PAGES for path in REPOSITORY_PATH.findall(read(page))}
    modules = {(page.name, name) for page in PAGES for name in re.findall(r"python -m tools\.(\w+)", read(page))}
    named |= {(page, f"tools/{name}.py") for page, name in modules}
    assert sorted((page, path) for page, path in named if not any(ROOT.glob(path))) == []


def test_the_pages_that_code_names_exist():
    sources = itertools.chain(ROOT.glob("jitgemm/**/*.py"), ROOT.glob("tools/*.py"), ROOT.glob("examples/*.py"))
    named = {name for source in sources for name in re.findall(r"docs/\w+\.md", read(source))}
    assert sorted(name for name in named if not (ROOT / name).exists()) == []


def test_the_readme_lists_every_page():
    listed = {ROOT / path for path, _ in links(ROOT / "README.md")}
    assert [page.name for page in PAGES[1:] if page not in listed] == []


@pytest.mark.parametrize("page", write_figure_tables.PAGES, ids=lambda page: page.name)
def test_the_figures_are_the_measured_ones(page):
    assert "<!-- figures: " in read(page)
    assert read(page) == write_figure_tables.filled(read(page)), "run python -m tools.write_figure_tables"


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("api.md", [*jitgemm.__all__, *EPILOGUES, *FORMATS]),
        ("planning.md", EVERY_FAMILY),
        ("cli.md", [*suites(), *CARDS, *map(flag_of, FIELDS)]),
        ("cli.md", re.findall(r"JITGEMM_\w+", read(ROOT / "jitgemm" / "settings.py"))),
    ],
    ids=["python", "families", "flags", "variables"],
)
def test_the_manual_names_each(page, names):
    words = set(re.findall(r"[\w-]+", read(ROOT / "docs" / page)))
    assert [name for name in names if name not in words] == []
