import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[2]


def run(folder, *arguments):
    tiny = ["--here", "--peer", "dibs", "--store", "sqlite", "--repeat", "1", "--scale", "0.002"]
    command = [sys.executable, "-m", "benchmarks", *tiny, "--out", folder, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_figures_merge_across_runs_and_a_failure_stands_in_its_figures_place(tmp_path):
    first = run(tmp_path, "--only", "drain", "bulk", "finished")
    assert first.returncode == 0, first.stderr
    assert "Huey not measured" in first.stdout

    second = run(tmp_path, "--only", "bulk", "--timeout", "0.001", "--scale", "100")
    assert second.returncode == 1
    assert "**FAILED** 1 of 1: `timed out" in second.stdout

    saved = json.loads((tmp_path / "results.json").read_text())
    rows = {series["row"]: series for series in saved["series"]}
    assert (rows["bulk"]["run"], rows["bulk"]["samples"]) == ("2", [])
    for row in ("drain", "behind", "stats", "list", "explain", "memory", "bytes"):
        assert rows[row]["run"] == "1"
        assert rows[row]["samples"][0] > 0
    assert {"Python", "dibs"} <= saved["runs"]["1"]["versions"].keys()
    assert {"dibs", "failed"} <= set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())


def test_the_scheduling_table_has_ratios_for_a_row_and_says_when_one_failed():
    tiny = ["--store", "sqlite", "--only", "parents", "--size", "20", "--repeat", "1"]
    command = [sys.executable, "-m", "benchmarks.scheduling", *tiny]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"^\| parents.* \| SQLite \| [\d,]+ (\| [\d.]+x ){4}\|$", done.stdout, re.MULTILINE)

    late = subprocess.run([*command, "--timeout", "0.001"], cwd=ROOT, capture_output=True, text=True)
    assert late.returncode == 1
    assert "**failed**" in late.stdout


@pytest.mark.long
def test_the_table_of_runs_has_ratios_for_a_drain_a_resume_and_a_latency():
    tiny = ["--store", "sqlite", "--only", "chunks", "resume", "stream", "--size", "10", "--repeat", "1"]
    command = [sys.executable, "-m", "benchmarks.runs", *tiny]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"\| SQLite \| [\d,.]+ / [\d,.]+ \| [\d.]+x \|", done.stdout)) == 3


@pytest.mark.long
def test_the_table_of_schedules_has_a_row_for_few_and_for_many():
    tiny = ["--store", "sqlite", "--size", "600", "--seconds", "1.5", "--repeat", "1"]
    command = [sys.executable, "-m", "benchmarks.schedules", *tiny]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"^\| sqlite \| (\d+) (?:\| [\d.]+ ){5}\|", done.stdout, re.MULTILINE) == ["10", "600"]
