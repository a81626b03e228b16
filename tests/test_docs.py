"""The manual's examples run, and the pages, sections and files that it names exist.

Each page's `python` blocks run, in order, as one program. Fragments are marked `py`, and are only compiled.
"""

import ast
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
TUTORIAL = DOCS / "tutorial.md"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def page_name(page):
    return str(page.relative_to(ROOT))


def blocks(page, language):
    return [code for marked, code in CODE_BLOCK.findall(page.read_text()) if marked == language]


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def links(page):
    """The file and the section, which may be empty, of each link within the project."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page.resolve(), section) for path, section in found]


def sections(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run(folder, *arguments):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=90
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != TUTORIAL and blocks(page, "python")], ids=page_name
)
def test_the_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(blocks(page, "python")))
    run(tmp_path, "example.py")


def test_the_first_example_prints_its_result_and_serves_a_worker(tmp_path):
    (tmp_path / "shop.py").write_text(blocks(ROOT / "README.md", "python")[0])
    assert run(tmp_path, "shop.py") == run(tmp_path, "shop.py") == "order 7: charged 1200 cents\n"
    run(tmp_path, "-m", "dibs", "enqueue", "charge", '{"order": 8, "cents": 5}')
    run(tmp_path, "-m", "dibs", "worker", "shop:app", "--until-idle")
    assert "order 8: charged 5 cents" in run(tmp_path, "-m", "dibs", "list", "--json")


def test_the_tutorial_can_be_followed(tmp_path):
    """One shell saves each `python` block, runs each `sh` block, and looks for each `text` in the output."""
    script = []
    for language, code in CODE_BLOCK.findall(TUTORIAL.read_text()):
        if language == "python":
            file_name = code.splitlines()[0].removeprefix("# ")
            script.append(f"printf %s {shlex.quote(code)} >> {file_name}")
        elif language == "sh":
            script.append(f"{{\n{code}}} > output\ncat output")
        elif language == "text":
            script.append(f"grep -F {shlex.quote(code.strip())} output")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["sh", "-exc", "\n".join(script)],
        cwd=tmp_path,
        env={**os.environ, "PATH": path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere_and_fragments_are_python(page):
    assert [target for target, _ in links(page) if not target.exists()] == []
    assert [(target, name) for target, name in links(page) if name and name not in sections(target)] == []
    for fragment in blocks(page, "py"):
        compile(fragment, page.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    listed = {target for target, _ in links(index)}
    assert [page for page in DOCS.rglob("*.md") if page != index and page.resolve() not in listed] == []


@pytest.mark.parametrize(
    "page",
    [ROOT / "CONTRIBUTING.md", DOCS / "internals/architecture.md", DOCS / "reference/glossary.md"],
    ids=page_name,
)
def test_the_paths_that_a_page_names_exist(page):
    """A path starts at the repository or at the package. `*` stands for each of the three stores."""
    named = re.findall(r"`([\w.*-]+/[\w.*/-]*|\w+\.(?:py|lua|sql|toml|txt))`", prose(page))
    paths = {path.replace("*", store) for path in named for store in ("sqlite", "redis", "postgres")}
    assert paths
    assert {
        path for path in paths if not (ROOT / path).exists() and not (ROOT / "src/dibs" / path).exists()
    } == set()


def test_the_pages_that_the_source_names_exist():
    named = {
        path
        for file in (ROOT / "src").rglob("*.py")
        for path in re.findall(r"docs/[\w/-]+\.md", file.read_text())
    }
    assert named
    assert {path for path in named if not (ROOT / path).exists()} == set()
