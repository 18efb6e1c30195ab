"""The manual against the product."""

import re
from pathlib import Path

import pytest
from typer.main import get_command

from milepost.cli import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_tests_and_benchmarks_that_pages_name_exist():
    named = {
        path for page in PAGES for path in re.findall(r"\b(?:tests|bench)/[\w/]+(?:\.py)?", page.read_text())
    }
    assert len(named) > 10 and [path for path in named if not (ROOT / path).exists()] == []


def test_the_commands_and_options_that_pages_name_exist():
    commands, unknown = get_command(app).commands, []
    for page in PAGES:
        for name, rest in re.findall(r"(?:^ *|`)milepost ([a-z]+)([^`#\n]*)", page.read_text(), re.MULTILINE):
            known = {option for each in commands[name].params for option in each.opts + each.secondary_opts}
            given = re.findall(r" (--?[a-z][\w-]*)", rest.partition(" -- ")[0])
            unknown += [f"{page.name}: {name} {option}" for option in given if option not in known]
    assert unknown == []


@pytest.mark.parametrize(
    ("page", "pattern"), [("troubleshooting.md", r"`([a-z]+\.\w+)`"), ("glossary.md", r"\n\| `([\w.]+)`")]
)
def test_the_settings_that_a_page_names_exist(page, pattern):
    settings = (ROOT / "docs" / "settings.md").read_text()
    named = set(re.findall(pattern, (ROOT / "docs" / page).read_text())) - {"metrics.jsonl"}
    assert len(named) > 20 and [key for key in named if not re.search(rf"\| `{key}[`.]", settings)] == []
