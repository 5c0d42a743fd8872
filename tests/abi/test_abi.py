"""The installed kbit against the stored baseline, the released headers, and those of a future."""

import gzip
import re
import shutil
import subprocess
from pathlib import Path

import interface
import pytest

HERE = Path(__file__).parent
FROZEN = HERE / "1.0"
RELEASES = sorted(HERE.glob("1.*"))
# A minor version may use up a reserved field, and add ops.
MAY_CHANGE = re.compile(r".*\.reserved\d*|KBIT_OP_COUNT|KBIT_ABI_MINOR")


def edited_headers(install, folder, edit):
    shutil.copytree(install.prefix / "include", folder)
    for header in folder.rglob("*.h"):
        header.write_text(edit(header.read_text()))
    return folder


@pytest.fixture(scope="module")
def describe(install, need):
    need("abidw", "abidiff")
    libraries = list(install.libdir.glob("libkbit*.so"))
    return lambda headers=install.prefix / "include": interface.describe(headers, libraries)


@pytest.fixture(scope="module")
def promised(describe):
    """The facts of every release. One that a later release changed is that of the earliest."""
    facts = {}
    for release in reversed(RELEASES):
        facts |= interface.facts(interface.describe(release, libraries=None))
    return facts


def differences(xml, folder):
    (folder / "current.abi").write_text(xml)
    (folder / "baseline.abi").write_bytes(gzip.decompress(interface.BASELINE.read_bytes()))
    command = ["abidiff", "--no-added-syms", folder / "baseline.abi", folder / "current.abi"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert not result.returncode & 1, result.stderr
    return result.stdout if result.returncode else ""


def broken_promises(promised, xml):
    current = interface.facts(xml)
    return {
        name: f"was {fact}, is {current.get(name)}"
        for name, fact in promised.items()
        if current.get(name) != fact and not MAY_CHANGE.fullmatch(name)
    }


def test_the_baseline_holds(describe, tmp_path):
    report = differences(describe(), tmp_path)
    assert not report, f"{report}\nIf that is meant, run: python3 tests/abi/interface.py BUILD_DIR"


def test_what_each_release_promised_holds(describe, promised):
    assert broken_promises(promised, describe()) == {}


@pytest.mark.parametrize(
    ("old", "new", "culprit"),
    [
        ("    void *log_user;\n", "    void *log_user, *inserted;\n", "kbit_context_options"),
        ("int32_t query; ", "float query; ", "kbit_call"),
        ("NO_STAGING = 1 << 0", "NO_STAGING = 1 << 20", "KBIT_EXEC_NO_STAGING"),
        ("int32_t priority;", "int64_t priority;", "kbit_plugin"),
        ("kbit_layer_destroy(", "kbit_layer_free(", "kbit_layer_destroy"),
        ("void *dst, uint8_t value,", "void *dst, int64_t value,", "kbit_fill"),
    ],
)
def test_both_notice_a_break(install, describe, promised, tmp_path, old, new, culprit):
    xml = describe(edited_headers(install, tmp_path / "h", lambda text: text.replace(old, new)))
    assert culprit in differences(xml, tmp_path)
    assert any(name.startswith(culprit) for name in broken_promises(promised, xml))


def plugin(install, folder, source, headers, *flags):
    install.compile(folder / "kbit-other.so", "-shared", "-fPIC", source, f"-I{headers}", *flags)
    return {"KBIT_PLUGIN_PATH": folder, "KBIT_BACKEND": "other"}


def test_a_program_of_1_0_runs(install, test_data, tmp_path):
    program = install.program(tmp_path / "program", FROZEN / "program.c", f"-I{FROZEN}")
    model = test_data / "checkpoints/nf4-nested"
    assert install.run(program, model, env={"KBIT_BACKEND": "cpu"}) == "ok on cpu:0\n"
    variables = plugin(install, tmp_path, FROZEN / "plugin.c", FROZEN)
    assert install.run(program, model, env=variables) == "ok on other:0\n"


def checked_kernels(install, variables):
    report = install.kbit.json(
        "check", "--quick", "--op", "int8_rescale,dequantize4", env=variables
    )
    assert report["passed"] and not report["failed"]
    return {row["kernel"] for row in report["kernels"]}


def test_a_plugin_of_1_0_passes_the_check(install, tmp_path):
    variables = plugin(install, tmp_path, FROZEN / "plugin.c", FROZEN)
    assert "frozen" in checked_kernels(install, variables)


@pytest.mark.parametrize("rebuilt", [False, True])
def test_a_plugin_of_1_0_is_passed_over_for_mxfp4(install, tmp_path, rebuilt):
    current = install.prefix / "include"
    program = install.program(tmp_path / "program", HERE / "mxfp4_program.c", f"-I{current}")
    variables = plugin(install, tmp_path, HERE / "older_plugin.c", current if rebuilt else FROZEN)
    assert install.run(program, env=variables) == "of 1.0, 18\n"


@pytest.mark.parametrize("rebuilt", [False, True])
def test_a_plugin_of_1_1_is_passed_over_for_row_formats(install, tmp_path, rebuilt):
    """It writes nothing, so each case that reached it would fail."""
    headers = install.prefix / "include" if rebuilt else HERE / "1.1"
    variables = plugin(install, tmp_path, HERE / "older_plugin.c", headers, "-DUNDERSTOOD_MINOR=1")
    check = ("check", "--sparse", "--op", "matmul4", "--format")
    assert install.kbit.json(*check, "int4,nvfp4,fp8,int8", env=variables)["passed"]
    assert install.kbit.json(*check, "mxfp4", env=variables, status=1)["failed"]


def as_next_minor(text):
    """With one more op, and one more field in each struct that may grow."""
    text = re.sub(r"(?<=define KBIT_ABI_MINOR )\d+", lambda minor: str(int(minor[0]) + 1), text)
    added_op = r"typedef struct kbit_added_args kbit_added_args;\n\1 X(ADDED, added)\n"
    text = re.sub(r"(#define KBIT_OPS\(X\)(?:.*\\\n)*.*)\n", added_op, text)
    return re.sub(r"(size_t struct_size;.*?\n)\}", r"\1void *newest;\n}", text, flags=re.DOTALL)


def test_a_plugin_newer_than_the_core(install, describe, promised, tmp_path):
    headers = edited_headers(install, tmp_path / "h", as_next_minor)
    assert broken_promises(promised, describe(headers)) == {}
    variables = plugin(install, tmp_path, HERE / "newer_plugin.c", headers)
    assert "newer" in checked_kernels(install, variables)
    assert "from the next minor version" in install.kbit("devices", env=variables).stdout
