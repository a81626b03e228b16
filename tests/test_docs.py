"""Each page's `python` blocks run, in order, as one program. Fragments are marked `py`."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(folder, *arguments):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=90
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda p: p.name)
def test_the_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(blocks(page, "python")))
    run(tmp_path, "example.py")


def test_the_first_example_prints_its_result_and_serves_a_worker(tmp_path):
    (tmp_path / "shop.py").write_text(blocks(ROOT / "README.md", "python")[0])
    assert run(tmp_path, "shop.py") == run(tmp_path, "shop.py") == "order 7: charged 1200 cents\n"
    run(tmp_path, "-m", "dibs", "enqueue", "charge", '{"order": 8, "cents": 5}')
    run(tmp_path, "-m", "dibs", "worker", "shop:app", "--until-idle")
    assert "order 8: charged 5 cents" in run(tmp_path, "-m", "dibs", "list", "--json")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_fragments_are_python(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for fragment in blocks(page, "py"):
        compile(fragment, page.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
