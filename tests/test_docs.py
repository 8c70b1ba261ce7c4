"""The README and the manual: their examples run, and their links lead somewhere."""

import re
import subprocess
import sys
import textwrap
from urllib.parse import unquote

import pytest

from tests.support.folders import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^( *)```([^\n]*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"""\]\(<?([^)\s>]+)|^\[[^\]]+\]: +(\S+)|(?:src|href)="([^"]+)""", re.MULTILINE)


def examples(text):
    """The runnable blocks as one program, with each line at its number on the page."""
    lines = []
    for block in FENCED.finditer(text):
        if block[2].split()[:1] == ["python"] and 'title="sketch"' not in block[2]:
            lines += [""] * (text.count("\n", 0, block.start(3)) - len(lines))
            lines += textwrap.dedent(block[3]).splitlines()
    return "\n".join(lines)


def run_examples(page, folder):
    """In a process of their own, as a reader's would be: a page may change JAX's settings."""
    runner = "exec(compile(__import__('sys').stdin.read(), __import__('sys').argv.pop(), 'exec'))"
    return subprocess.run(
        [sys.executable, "-X", "utf8", "-c", runner, str(page)],
        input=examples(page.read_text("utf-8")),
        cwd=folder,
        capture_output=True,
        encoding="utf-8",
        timeout=280,
    )


def anchors(page):
    headings = re.findall(r"^#+ +(.*)", FENCED.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}


def links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", page.read_text("utf-8")))
    found = ("".join(groups) for groups in LINK.findall(prose))
    return [link for link in found if not re.match(r"[a-z]+:", link)]


def broken_links(page):
    for link in links(page):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p.read_text("utf-8"))], ids=lambda p: p.name)
def test_the_examples_run(page, tmp_path):
    done = run_examples(page, tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_relative_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


def test_the_readme_links_every_page():
    linked = {link.partition("#")[0] for link in links(PAGES[0])}
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in linked] == []


def test_a_faulty_page_is_caught(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `title`\n[good](#a-title) [bad](#other) [gone](gone.md) `x[0](y)`\n"
        '```python\nx = 0\n```\n```python title="sketch"\nx = 1\n```\n```python\n1 / x\n```\n'
    )
    assert list(broken_links(page)) == ["#other", "gone.md"]
    errors = run_examples(page, tmp_path).stderr
    assert "ZeroDivisionError" in errors
    assert 'page.md", line 10' in errors
