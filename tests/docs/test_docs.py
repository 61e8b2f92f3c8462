"""The code in the manual runs, and its links lead somewhere.

A page's Python blocks run in order as one script. A C block with a main() is built and run.
A block that opens with "no-run" after its language is only compiled.
"""

import inspect
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

import kvferry

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
FENCE = re.compile(r"^( *)```(\w*)([^\n]*)\n(.*?)^\1```", re.M | re.S)


class Block(NamedTuple):
    line: int  # of its opening fence
    runs: bool
    code: str


def blocks(page, language):
    text = page.read_text()
    return [
        Block(text.count("\n", 0, at.start()) + 1, "no-run" not in at[3], textwrap.dedent(at[4]))
        for at in FENCE.finditer(text)
        if at[2] == language
    ]


def run(command, folder):
    result = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=300, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr


def run_python(page, folder):
    script = ""
    for block in blocks(page, "python"):
        compile("\n" * block.line + block.code, page, "exec")
        if block.runs:
            # The padding keeps the page's line numbers in a traceback.
            script += "\n" * (block.line - script.count("\n")) + block.code
    (folder / "page.py").write_text(script)
    run([sys.executable, "page.py"], folder)


def run_c(page, block, folder):
    libraries = Path(os.environ["KVFERRY_LIBRARY"]).parent
    (folder / "page.c").write_text(f'#line {block.line + 1} "{page}"\n{block.code}')
    store = ["-lkvferry-store"] if "kvferry_store.h" in block.code else []
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", *store, "-lkvferry", "-pthread"]
    run(["cc", "-Wall", "-Werror", f"-I{ROOT / 'include'}", "page.c", *linking], folder)
    if block.runs:
        run([folder / "a.out"], folder)


@pytest.mark.parametrize(
    "page", [pytest.param(page, id=page.name) for page in PAGES if blocks(page, "python")]
)
def test_the_python_of_a_page_runs(page, tmp_path):
    run_python(page, tmp_path)


@pytest.mark.parametrize(
    ("page", "block"),
    [
        pytest.param(page, block, id=f"{page.name}:{block.line}")
        for page in PAGES
        for block in blocks(page, "c")
        if re.search(r"\bmain\(", block.code)
    ],
)
def test_a_c_program_runs(page, block, tmp_path):
    run_c(page, block, tmp_path)


def words_of(page):
    return set(re.findall(r"\w+", (ROOT / "docs" / page).read_text()))


def test_the_c_reference_names_every_function_and_no_other():
    header = (ROOT / "include/kvferry.h").read_text()
    functions = set(re.findall(r"^KVF_API [^(]*?(kvf_\w+)\(", header, re.M))
    assert functions - words_of("c.md") == set()

    headers = "".join(path.read_text() for path in ROOT.glob("include/*.h"))
    manual = "".join(page.read_text() for page in PAGES)
    named = set(re.findall(r"\b(?:kvf|KVF)_\w*[^\W_]\b", manual))
    assert named - set(re.findall(r"\w+", headers)) == set()


def test_the_python_reference_names_every_public_name_and_argument():
    names = set(kvferry.__all__)
    for name in names - {"Store"}:
        thing = getattr(kvferry, name)
        members = vars(thing) if inspect.isclass(thing) else {name: thing}
        for member, value in members.items():
            if member == "__init__" and name in ("Engine", "Layout", "Span"):
                names |= set(inspect.signature(value).parameters)
            elif not member.startswith("_"):
                names.add(member)
                names |= set(inspect.signature(value).parameters if callable(value) else ())
    assert names - {"self"} - words_of("python.md") == set()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
        for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_a_page_with_wrong_code_fails(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nx = 0\n```\n```python no-run\nx = 1\n```\n```python\n1 / x\n```\n"
        "```c\nint main(void) { return 1; }\n```\n"
    )
    with pytest.raises(AssertionError, match=r"(?s)line 8.*ZeroDivisionError"):
        run_python(page, tmp_path)
    with pytest.raises(AssertionError):
        run_c(page, blocks(page, "c")[0], tmp_path)
    assert (tmp_path / "a.out").exists()
