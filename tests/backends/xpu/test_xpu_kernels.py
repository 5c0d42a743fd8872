"""The plugin's kernels, executed from the shipped SPIR-V through the real loader."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

CODEC = "quantize4,dequantize4,quantize8,dequantize8"
FORWARD = "matmul4,matmul4_grouped"
BACKWARD = "matmul4_backward,matmul4_grouped_backward"
INT8_PRODUCTS = "int8_matmul,int8_linear"
INT8 = f"int8_quantize,int8_outliers,int8_dequantize,int8_rescale,{INT8_PRODUCTS}"
XMX_OPS = f"{FORWARD},{BACKWARD},{INT8_PRODUCTS}"
TIME_LIMIT_SECONDS = 1800

# mtl has only the portable tier, and gets every op, cut up to use every core. The dearest take the
# quick set, since the hip stand-in gives their source the whole one. The first runs compile one
# module each. Emulating dpas is slow, most of all in 16 lanes, so the xmx tier gets a part. Each
# run has a kernel that it must reach.
RUNS = {
    "optimizer": ("mtl", "optimizer_step", ["--quick"], "adam8"),
    "int8": ("mtl", INT8, [], "int8_tile"),
    "forward": ("mtl", f"matmul,{FORWARD}", ["--quick"], "gemv4_m16"),
    "codec": ("mtl", CODEC, [], "quantize4"),
    "xmx8": ("dg2", "matmul4,matmul4_grouped_backward,int8_linear", ["--tier", "xmx"], "xmx4"),
    "backward": ("mtl", BACKWARD, ["--quick"], "matmul_tile"),
    "multi": ("mtl", "matmul4_multi,gather_columns", [], "gather_columns"),
    "optimizer16": ("pvc", "optimizer_step", ["--tier", "xmx", "--quick"], "step8"),
    "xmx16": ("pvc", XMX_OPS, ["--tier", "xmx", "--quick"], "xmx_int8"),
}


@pytest.fixture(scope="module")
def check(kbit, executing):
    """Gives the report of a `kbit check` that passed, the kernels that ran, and its warnings."""

    def run(chip, ops, options, **variables):
        result = subprocess.run(
            [kbit.path, "check", "--json", "--backend", "xpu", "--op", ops, *options],
            env=kbit.environment(executing | variables | {"STANDIN_DEVICES": chip}),
            capture_output=True,
            text=True,
            timeout=TIME_LIMIT_SECONDS,
            check=False,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        report = json.loads(result.stdout)
        assert {row["op"] for row in report["kernels"]} == set(ops.split(","))
        return report, {row["kernel"] for row in report["kernels"]}, result.stderr

    return run


@pytest.fixture(scope="module")
def runs(check):
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return {name: pool.submit(check, *run[:3]) for name, run in RUNS.items()}


def test_the_runs_cover_every_op(kbit, standin):
    refusal = kbit("check", "--op", "?", status=2).stderr.splitlines()[0]
    portable = ",".join(ops for chip, ops, *_ in RUNS.values() if chip == "mtl")
    assert set(portable.split(",")) == set(refusal.split("choose from ")[1].split(", "))


@pytest.mark.parametrize("name", RUNS)
def test_check_passes_with_no_fallback(runs, name):
    report, kernels, warnings = runs[name].result()
    assert warnings == ""
    assert report["skipped"] == ["graph replay: the device has no graphs"]
    assert RUNS[name][-1] in kernels


@pytest.mark.parametrize(
    ("fault", "messages"),
    [
        ("xmx-build", ["the XMX module did not build and is switched off"]),
        (
            "xmx-wrong",
            [f"the {kind} XMX kernels failed their self-test" for kind in ("4-bit", "int8")],
        ),
    ],
)
def test_a_faulty_xmx_kernel_is_switched_off(check, fault, messages):
    options = ["--tier", "xmx", "--quick"]
    _, kernels, warnings = check(
        "pvc", "matmul4_backward,int8_matmul", options, STANDIN_FAULT=fault
    )
    low_rank = "matmul4_backward+matmul"
    int8 = {"int8_gemv_m4", "int8_gemv_m8", "int8_tile"}
    assert kernels == {"matmul_tile", "matmul_tile_packed", low_rank, *int8, "none"}
    assert len(warnings.splitlines()) == len(messages)
    assert all(message in warnings for message in messages)


def test_only_the_family_in_use_is_built(check):
    *_, log = check("pvc", "dequantize8", ["--tier", "xmx", "--quick"], KBIT_LOG="info")
    built = [line for line in log.splitlines() if "building" in line]
    assert len(built) == 1 and "the codec module" in built[0]


@pytest.mark.parametrize(
    "program", ["backends/xpu/test-kernels", "check/test-vectors", "check/test-values"]
)
def test_the_c_suites_pass(kbit, build_dir, executing, test_data, program):
    variables = executing | {"KBIT_BACKEND": "xpu", "KBIT_TEST_DATA": test_data}
    result = subprocess.run(
        build_dir / "tests" / program,
        env=kbit.environment(variables),
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0 and "warning" not in result.stderr, result.stdout + result.stderr
