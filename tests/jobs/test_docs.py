"""The Python blocks of each page run on 2 ranks, in order, and the pages' links lead somewhere."""

import re

import pytest

from tests.harness.jobs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OPTIONAL = ("torch", "jax", "paddle")
FENCE = re.compile(r"^( *)```([^\n]*)\n(.*?)^\1```", re.M | re.S)
RUN = "import sys; exec(compile(open(sys.argv[1]).read(), sys.argv.pop(2), 'exec'))"


def program_of(text):
    """The blocks marked `python`, each on the lines it has in `text`, so tracebacks point there."""
    lines = []
    for block in FENCE.finditer(text):
        if block[2].strip() == "python":
            lines += [""] * (text.count("\n", 0, block.start(3)) - len(lines))
            lines += [line.removeprefix(block[1]) for line in block[3].splitlines()]
    return "\n".join(lines)


def page_name(page):
    return page.name


def test_only_python_blocks_are_taken_and_keep_their_lines():
    text = "# A\n```python\na = 1\n```\n```python no-run\nb\n```\n```sh\nc\n```\n"
    text += "- item\n  ```python\n  if a:\n      d = 2\n  ```\n"
    taken = {n: line for n, line in enumerate(program_of(text).split("\n"), 1) if line}
    assert taken == {3: "a = 1", 13: "if a:", 14: "    d = 2"}


@pytest.mark.parametrize("page", [p for p in PAGES if program_of(p.read_text())], ids=page_name)
def test_python_blocks_run(page, run_ranks, tmp_path):
    program = program_of(page.read_text())
    for package in OPTIONAL:
        if re.search(rf"^\s*(import|from) (mpicoll\.)?{package}\b", program, re.M):
            pytest.importorskip(package)
    (tmp_path / "blocks.py").write_text(program)
    job = run_ranks(2, "-c", RUN, "blocks.py", page, cwd=tmp_path, timeout=180)
    assert job.returncode == 0, job.stdout + job.stderr


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
