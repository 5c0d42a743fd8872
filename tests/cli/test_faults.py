"""The command under tests/faults: killed at each call on a file, or short of memory."""

import itertools
import json
import os
import re
import shutil
import signal

import pytest
from model_files import noise, save, save_model, snapshot

FAIL_ALLOCATION, KILL_AT_FILE_CALL = 1, 3
PARTIAL = ".out.kbit-partial"
# tests/faults fails every allocation of the libraries, without a process for each.
ALLOCATION_STEP = int(os.environ.get("KBIT_TEST_FAULT_STEP", "11"))
# The last is what glibc's loader says for some of its own allocations.
LACK_OF_MEMORY = " memory|cannot allocate|cannot open shared object file"


@pytest.fixture
def faulty(kbit, build_dir, without_asan):
    command = type(kbit)(build_dir / "tests/faults/kbit-with-faults")

    def run(arguments, kind, number, without_swap=False):
        plan = f"{kind} {number} 0 {int(without_swap)}"
        env = {"FAULT_PLAN": plan, "KBIT_BACKEND": "cpu", "KBIT_NUM_THREADS": 1}
        return command(*arguments, env=env, status=None if number else 0)

    return run


@pytest.fixture
def source(tmp_path):
    tensors = {"a.weight": noise(1, 32), "a.bias": noise(1)}
    return save_model(tmp_path / "source", tensors, shards=2)


def state_of(out):
    return snapshot(out) if out.is_dir() else out.exists() and out.read_bytes()


def put_old_output(work, is_folder):
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir()
    (save_model if is_folder else save)(work / "out", {"old": noise(1)})
    return state_of(work / "out")


@pytest.mark.parametrize("how", ["new", "force", "force-file", "force-without-swap"])
def test_kill_at_every_step(faulty, source, tmp_path, how):
    work = tmp_path / "work"
    out = work / "out"
    is_folder, without_swap = how != "force-file", how == "force-without-swap"
    source = source if is_folder else source / "model-00001-of-00002.safetensors"
    command = ["quantize", source, out] + ["--force"] * (how != "new")

    def reset():
        put_old_output(work, is_folder)
        if how == "new":
            shutil.rmtree(out)
        return state_of(out)

    old = reset()
    calls = int(faulty(command, KILL_AT_FILE_CALL, 0, without_swap).stderr.split()[-1])
    whole = state_of(out)
    seen = []
    for number in range(1, calls + 1):
        reset()
        killed = faulty(command, KILL_AT_FILE_CALL, number, without_swap)
        assert killed.returncode == -signal.SIGKILL
        assert {path.name for path in work.iterdir()} <= {"out", PARTIAL}
        if state_of(out) in (old, whole):
            seen.append("old" if state_of(out) == old else "whole")
        else:
            assert not out.exists() and state_of(work / PARTIAL / "old") == old
            refused = faulty(command[:-1], KILL_AT_FILE_CALL, calls, without_swap)
            assert "already exists" in refused.stderr and state_of(out) == old
            seen.append("aside")
        rerun = command + ["--force"] * (seen[-1] == "whole")
        faulty(rerun, KILL_AT_FILE_CALL, 0, without_swap)
        assert state_of(out) == whole and list(work.iterdir()) == [out]
    stages = [stage for stage, _ in itertools.groupby(seen)]
    assert stages == ["old"] + ["aside"] * without_swap + ["whole"]
    print(f"killed at each of {calls} calls")


def report_in(output):
    return {key: value for key, value in json.loads(output).items() if key != "seconds"}


@pytest.mark.parametrize("name", ["quantize", "dequantize", "inspect"])
def test_the_command_without_memory(kbit, faulty, source, tmp_path, name):
    (source / "left-out.bin").touch()
    work, small = tmp_path / "work", tmp_path / "small"
    kbit("quantize", source, small)
    command = {
        "quantize": ["quantize", source, work / "out", "--force", "--json"],
        "dequantize": ["dequantize", small, work / "out", "--force", "--json"],
        "inspect": ["inspect", small, "--against", source, "--json"],
    }[name]
    old = put_old_output(work, is_folder=True)
    sound = faulty(command, FAIL_ALLOCATION, 0)
    whole, calls = state_of(work / "out"), int(sound.stderr.split()[-1])
    left = whole
    numbers = range(1, calls + 1, ALLOCATION_STEP)
    for number in numbers:
        if left != old:
            put_old_output(work, is_folder=True)
        result = faulty(command, FAIL_ALLOCATION, number)
        left = state_of(work / "out")
        story = f"allocation {number}: {result.stderr}"
        assert list(work.iterdir()) == [work / "out"], story
        if result.returncode == 0:
            assert left == whole and report_in(result.stdout) == report_in(sound.stdout), story
        else:
            assert result.returncode == 1 and re.search(LACK_OF_MEMORY, result.stderr), story
            assert left == old or (left == whole and "is complete" in result.stderr), story
    print(f"failed {len(numbers)} of {calls} allocations")
