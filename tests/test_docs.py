"""The README and the manual: their examples run, their links lead somewhere, and they list every call."""

import functools
import re
import subprocess
import sys
import textwrap
from urllib.parse import unquote

import numpy as np
import pytest

import ooc
from tests.support import public_calls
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


def names_in(page):
    """The names in a page's inline code, as `ooc.save` in "`ooc.save(path, tree)`"."""
    prose = FENCED.sub("", (ROOT / "docs" / page).read_text("utf-8"))
    return set(re.findall(r"`([\w.]+)(?:\([^`]*\))?`", prose))


def test_the_reference_lists_every_public_call():
    listed = names_in("reference.md")
    # NumPy's twins stand on the two pages that the reference links for them, some only by their family.
    twins = names_in("numpy.md") | names_in("reductions.md")
    twins |= {name for name in dir(np) if isinstance(getattr(np, name), np.ufunc)}
    twins |= {form for name in twins for form in (f"nan{name}", f"{name}_like")} | {"atleast_2d"}
    twins &= set(dir(np)) - public_calls.NOT_NUMPYS

    def is_listed(name):
        owner, _, last = name.rpartition(".")
        if owner == "ooc":
            return name in listed or last in twins
        return bool({name, last, f"x.{last}"} & listed)

    names = [*public_calls.functions_and_classes(), *public_calls.members(ooc.Array)]
    names += public_calls.members(ooc.random.Generator)
    assert [name for name in names if not is_listed(name)] == []


def test_the_reference_names_no_call_that_is_gone():
    named = [name.split(".")[1:] for name in names_in("reference.md") if name.startswith("ooc.")]
    assert ["save"] in named
    for path in named:
        functools.reduce(getattr, path, ooc)


def plan_columns(text):
    """A printed plan as its first line and {heading: cells}."""
    summary, *rows = text.strip().splitlines()
    cells = (re.split(r" {2,}", row) for row in rows)
    return summary, {column[0]: list(column[1:]) for column in zip(*cells, strict=True)}


def test_the_sample_of_explain_is_true(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs" / "concepts.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    exec(examples(page), {})
    summary, printed = plan_columns(capsys.readouterr().out.replace(f"{tmp_path}/", ""))
    shown_summary, shown = plan_columns(next(b[3] for b in FENCED.finditer(page) if b[2] == "text"))

    # Tiles, panels and routes depend on the processor, and so do the bytes that the product reads.
    def without_amounts(text):
        return re.sub(r"(reads|peaks at) \S+", r"\1", text)

    assert without_amounts(summary) == without_amounts(shown_summary)
    assert list(printed) == list(shown)
    assert set(shown) <= names_in("concepts.md")
    for heading in ("stage", "loops", "written", "inputs"):
        assert printed[heading] == shown[heading]
    assert printed["read"][1:] == shown["read"][1:]
    assert [work.split()[0] for work in printed["work"]] == [work.split()[0] for work in shown["work"]]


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
