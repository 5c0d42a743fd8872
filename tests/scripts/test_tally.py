"""scripts/tally.py must never count a crash or a hidden skip as a pass."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

TALLY = Path(__file__).resolve().parents[2] / "scripts" / "tally.py"
ONE_PASS = "[ RUN      ] a\n[       OK ] a\n"


def write_build(folder, stdout, result="OK", python=""):
    (folder / "meson-logs").mkdir(parents=True)
    program = {"name": "suite", "result": result, "stdout": stdout}
    (folder / "meson-logs" / "testlog.json").write_text(json.dumps(program))
    (folder / "pytest.xml").write_text(f'<s><testcase name="p">{python}</testcase></s>')
    return folder


def tally(*arguments, ci="true"):
    command = [sys.executable, TALLY, *arguments]
    result = subprocess.run(command, env={"CI": ci}, capture_output=True, text=True, check=False)
    last = result.stdout.splitlines()[-1]
    assert (result.returncode == 0) == last.endswith(" 0 failed")
    return last


@pytest.mark.parametrize(
    ("rest", "result", "want"),
    [
        ("[ RUN      ] b c\nnoise\n[       OK ] b c\n", "OK", "3 passed, 0 failed"),
        ("[ RUN      ] b\n[  FAILED  ] b\n", "FAIL", "2 passed, 1 failed"),
        ("[ RUN      ] crashes\n", "FAIL", "2 passed, 1 failed"),
        ("a leak, found at exit\n", "FAIL", "2 passed, 1 failed"),
        ("[ RUN      ] b\nneeds a GPU\n[  SKIPPED ] b\n", "OK", "2 passed, 0 failed"),
        ("[ RUN      ] b\nneeds a tool\n[  SKIPPED ] b\n", "OK", "2 passed, 1 failed"),
    ],
)
def test_cmocka_cases_count_one_by_one(tmp_path, rest, result, want):
    assert tally(write_build(tmp_path, ONE_PASS + rest, result)) == want


def test_a_skip_fails_only_in_ci(tmp_path):
    build = write_build(tmp_path, ONE_PASS, python='<skipped message="needs torch"/>')
    assert tally(build) == "1 passed, 1 failed"
    assert tally(build, ci="") == "1 passed, 0 failed"


def test_a_case_counts_once_and_its_failure_stands(tmp_path):
    good = write_build(tmp_path / "good", ONE_PASS)
    bad = write_build(tmp_path / "bad", ONE_PASS, python="<failure/>")
    assert tally(bad, good) == "1 passed, 1 failed"
    assert tally(good, tmp_path / "unbuilt", "--failed", "lint") == "2 passed, 3 failed"
