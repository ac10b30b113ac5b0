"""The manual is short, its links and paths exist, and its production file is the shipped one."""

import re
from pathlib import Path

import pytest
import yaml

from tests.support import ROOT

README = ROOT / "README.md"
MANUAL = [README, *sorted(ROOT.glob("docs/*.md"))]
PAGES = sorted({*MANUAL, *ROOT.glob("*.md"), ROOT / "benchmarks/README.md"})
# A path in backticks is the repository's if it begins with one of these.
FOLDERS = r"\.ci|\.github|app|benchmarks|deploy|docs|drafters|requirements|scripts|testkit|tests"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page: Path):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page: Path):
    """As GitHub makes them. It numbers a heading that repeats."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{slug}-{n}" if n else slug for slug in slugs for n in range(slugs.count(slug))}


def resolves(page: Path, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def broken_links(page: Path):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [link for link in links if not resolves(page, link)]


def missing_paths(page: Path):
    """A path may be a glob, or have `::test_name` or `:line` after it."""
    spans = re.findall(r"`([^`]+)`", prose(page))
    matches = (re.fullmatch(rf"((?:{FOLDERS})/[\w./*-]*)(:.*)?", span) for span in spans)
    return [match[1] for match in matches if match and not any(ROOT.glob(match[1].rstrip("/")))]


@each_page
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


@each_page
def test_every_repository_path_exists(page):
    assert missing_paths(page) == []


def test_the_readme_links_to_every_page():
    readme = README.read_text()
    others = [page.relative_to(ROOT) for page in PAGES if page != README]
    assert [page for page in others if f"]({page}" not in readme] == []


def test_the_manual_has_at_most_20000_words():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= 20_000


def test_the_operators_guide_shows_the_shipped_deployment():
    (shown,) = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/start.md").read_text())
    assert yaml.safe_load(shown) == yaml.safe_load((ROOT / "deploy/rocm.yaml").read_text())


def test_a_broken_link_or_path_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# What runs at `K=0`\n[a](#what-runs-at-k0) [b](page.md#comment) [`c`](gone.md)\n"
        "[d](https://example.com/#x) `app/server/` `app/gone.py` `Qwen/Qwen3-8B`\n"
        "```sh\n# comment\n```\n"
    )
    assert broken_links(page) == ["page.md#comment", "gone.md"]
    assert missing_paths(page) == ["app/gone.py"]
