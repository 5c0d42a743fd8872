"""examples/train.c, on the backend that the caller's KBIT_BACKEND selects."""

import subprocess

import pytest


def losses(build_dir, bits):
    command = [build_dir / "examples" / "train", bits]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f"{bits}-bit state" in output
    return [float(line.split()[-1]) for line in output.splitlines() if line.startswith("step")]


def test_loss_falls_as_with_32_bit_state(build_dir):
    narrow, wide = losses(build_dir, "8"), losses(build_dir, "32")
    assert narrow == sorted(narrow, reverse=True)
    assert narrow[-1] < narrow[0] / 100
    assert narrow != wide
    assert narrow[-1] == pytest.approx(wide[-1], rel=0.15)
