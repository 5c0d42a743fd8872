"""Counts the test cases that scripts/test ran, and ends with "N passed, N failed".

A case that ran in several build directories counts once, and fails if it failed in any. With
CI=true a skip is a failure, unless its reason is the lack of a GPU.
"""

import argparse
import json
import os
import re
import sys
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

# One cmocka case: its name, what it printed, and its verdict if it lived to give one.
CMOCKA_CASE = re.compile(
    r"^\[ RUN +\] ([^\n]+)\n(.*?)(?:\[ +(OK|FAILED|SKIPPED) +\] \1$|(?=^\[ RUN )|\Z)",
    re.MULTILINE | re.DOTALL,
)


class Outcome(IntEnum):
    """Of two outcomes of one case, the higher stands."""

    SKIPPED = 0
    PASSED = 1
    FAILED = 2


class Case(NamedTuple):
    name: str
    outcome: Outcome
    reason: str = ""


VERDICTS = {"OK": Outcome.PASSED, "SKIP": Outcome.SKIPPED, "SKIPPED": Outcome.SKIPPED}


def meson_cases(log: Path) -> Iterator[Case]:
    """A program that is not cmocka, or that fails outside its cases, is itself a case."""
    for line in log.read_text(encoding="utf-8").splitlines():
        program = json.loads(line)
        output = program.get("stdout", "")
        cases = [
            Case(f"{program['name']}: {name}", VERDICTS.get(verdict, Outcome.FAILED), said)
            for name, said, verdict in CMOCKA_CASE.findall(output)
        ]
        yield from cases
        outcome = VERDICTS.get(program["result"], Outcome.FAILED)
        explained = any(case.outcome == Outcome.FAILED for case in cases)
        if not cases or (outcome == Outcome.FAILED and not explained):
            yield Case(program["name"], outcome, output + program.get("stderr", ""))


def pytest_cases(log: Path) -> Iterator[Case]:
    for case in ElementTree.parse(log).iter("testcase"):
        name = f"{case.get('classname')}: {case.get('name')}"
        skip = case.find("skipped")
        if case.find("failure") is not None or case.find("error") is not None:
            yield Case(name, Outcome.FAILED)
        elif skip is not None:
            # Skips are grouped by their first line. A whole file's has its reason in the text.
            message = skip.get("message", "").removeprefix("collection skipped")
            yield Case(name, Outcome.SKIPPED, f"{message}\n{skip.text or ''}")
        else:
            yield Case(name, Outcome.PASSED)


def cases_in(build: Path) -> Iterator[Case]:
    """The results in a build directory, or in one report of pytest's."""
    logs = {build / "meson-logs/testlog.json": meson_cases, build / "pytest.xml": pytest_cases}
    for log, read in ({build: pytest_cases} if build.suffix == ".xml" else logs).items():
        if log.is_file():
            yield from read(log)
        else:
            yield Case(f"{log} was not written", Outcome.FAILED)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", nargs="*", type=Path, metavar="BUILD_DIR")
    parser.add_argument("--failed", action="append", default=[], help="a failed step to count")
    arguments = parser.parse_intermixed_args()

    merged = {step: Case(step, Outcome.FAILED) for step in arguments.failed}
    for build in arguments.builds:
        for case in cases_in(build):
            merged[case.name] = max(case, merged.get(case.name, case))
    strict = os.environ.get("CI") == "true"
    passed = failed = 0
    skips: dict[str, int] = {}
    for name, outcome, reason in merged.values():
        if outcome == Outcome.PASSED:
            passed += 1
        elif outcome == Outcome.FAILED or (strict and "GPU" not in reason):
            failed += 1
            print(f"{outcome.name}: {name}")
        else:
            summary = reason.strip().partition("\n")[0]
            skips[summary] = skips.get(summary, 0) + 1
    for summary, count in skips.items():
        print(f"{count} skipped: {summary}")
    print(f"{passed} passed, {failed} failed")
    return int(failed > 0 or (passed == 0 and bool(arguments.builds)))


if __name__ == "__main__":
    sys.exit(main())
