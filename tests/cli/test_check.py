"""kbit check: its options, its report and its exit status."""

import re

import pytest

QUICK = ("check", "--backend", "cpu", "--quick")


def test_every_op_runs_at_every_tier(kbit):
    report = kbit.json(*QUICK)
    pairs = {(row["op"], row["tier"]) for row in report["kernels"]}
    ops, tiers = map(set, zip(*pairs, strict=True))
    assert len(ops) == 18
    assert "portable" in tiers
    assert len(pairs) == len(ops) * len(tiers)
    assert report["ok"]
    assert report["failures"] == report["skipped"] == []
    assert report["passed"] == sum(row["passed"] for row in report["kernels"])


def test_quick_reaches_the_kernels_of_the_default_set(kbit):
    def kernels(*arguments):
        report = kbit.json(*arguments, "--op", "int8_matmul")
        return {(row["tier"], row["kernel"]) for row in report["kernels"]}

    assert kernels(*QUICK) == kernels("check", "--backend", "cpu")


def test_sparse_reaches_the_same_kernels_in_fewer_runs(kbit):
    quick = kbit.json(*QUICK, "--op", "matmul4")
    sparse = kbit.json("check", "--backend", "cpu", "--sparse", "--op", "matmul4")
    names = [{row["kernel"] for row in report["kernels"]} for report in (quick, sparse)]
    assert names[0] == names[1]
    assert sparse["failed"] == 0 < sparse["passed"] < quick["passed"] / 4


def test_filters_take_lists_and_repeats(kbit):
    report = kbit.json(*QUICK, "--op=Quantize4, matmul4", "--op=quantize8", "--tier=portable")
    assert {row["op"] for row in report["kernels"]} == {"quantize4", "matmul4", "quantize8"}
    assert {row["tier"] for row in report["kernels"]} == {"portable"}


def test_a_format_selects_its_cases(kbit):
    def runs(formats):
        report = kbit.json(*QUICK, "--tier=portable", "--op=dequantize4,quantize8", *formats)
        return {row["op"] for row in report["kernels"]}, report["passed"]

    (ops, one), (_, two) = runs(["--format=fp8"]), runs(["--format=FP8,int4"])
    assert ops == {"dequantize4"}
    assert 0 < one < two


def test_text_ends_with_the_counts(kbit):
    lines = kbit(*QUICK, "--op", "int8_rescale", "--seed", 7).stdout.splitlines()
    assert lines[1].split() == ["op", "tier", "kernel", "passed", "failed"]
    assert re.fullmatch(r"[1-9]\d* passed, 0 failed", lines[-1])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--op", "matmul5"), "matmul4_grouped"),
        (("--op", ""), "matmul4_grouped"),
        (("--format", "int3"), "nvfp4"),
        (("--tier", "turbo"), "portable"),
        (("--large",), "--quick"),
        (("--seed", "many"), "--seed"),
    ],
)
def test_a_mistake_names_what_is_valid(kbit, arguments, words):
    result = kbit(*QUICK, *arguments, status=2)
    assert words in result.stderr
    assert result.stdout == ""


def test_a_missing_backend_is_a_failure(kbit):
    assert "absent" in kbit("check", "--backend", "absent", status=1).stderr


@pytest.fixture
def faulty(build_dir):
    folder = build_dir / "tests" / "check"
    return {
        "KBIT_PLUGIN_PATH": folder,
        "KBIT_TEST_CPU_PLUGIN": build_dir / "backends" / "cpu" / "kbit-cpu.so",
        "KBIT_TEST_FAULT": "wrong-code",
    }


def test_a_wrong_kernel_fails_and_the_rest_still_runs(kbit, faulty):
    arguments = ("check", "--backend", "faulty", "--quick", "--op", "quantize8,matmul")
    report = kbit.json(*arguments, env=faulty, status=1)
    assert not report["ok"]
    assert {row["op"] for row in report["kernels"] if row["failed"]} == {"quantize8"}
    assert any(row["op"] == "matmul" and row["passed"] for row in report["kernels"])
    assert 0 < len(report["failures"]) < report["failed"]
    first = kbit(*arguments, env=faulty, status=1).stdout.splitlines()[0]
    assert re.match(r"FAIL quantize8 .*kernel=faulty .*: codes\[\d+\] got \d+, want \d+", first)
