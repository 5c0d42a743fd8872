"""DST appears whole or not at all, and memory does not grow with the model."""

import os
import resource
import signal
import subprocess
import time

import pytest
from model_files import load, noise, save, save_large, save_model, small_tensors, snapshot

MB = 10**6
OLD = {"old": noise(1)}


@pytest.fixture
def source(tmp_path):
    return save_model(tmp_path / "source", small_tensors())


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_force_replaces_the_whole_folder(kbit, tmp_path, source):
    out = save_model(tmp_path / "out", small_tensors(), shards=2)
    (out / "link").symlink_to(source)
    before = snapshot(tmp_path)
    assert "--force" in kbit("quantize", source, out, status=1).stderr
    assert snapshot(tmp_path) == before
    kbit("quantize", source, out, "--force")
    assert names(out) == names(source) == ["config.json", "model.safetensors"]
    assert names(tmp_path) == ["out", "source"]


@pytest.mark.parametrize(
    ("destination", "message"),
    [
        ("source", "is the source"),
        ("source/../source/", "is the source"),
        ("link", "is the source"),
        ("source/model.safetensors", "is the source"),
        ("../{parent}", "is the source, or holds it"),
        ("source/config.json", "is not a folder"),
        (".", "a name of its own"),
        ("absent/out", "no folder absent"),
    ],
)
def test_force_never_harms_the_source(kbit, tmp_path, source, destination, message):
    (tmp_path / "link").symlink_to(source)
    before = snapshot(tmp_path)
    destination = destination.format(parent=tmp_path.name)
    result = kbit("quantize", "source", destination, "--force", cwd=tmp_path, status=1)
    assert message in result.stderr
    assert snapshot(tmp_path) == before


def test_a_write_that_fails_keeps_the_old_output(kbit, tmp_path, source):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    out = save_model(tmp_path / "out", small_tensors())
    before = snapshot(tmp_path)
    result = kbit("quantize", source, out, "--force", preexec_fn=limit_file_size, status=1)
    assert f"cannot write {out}/model.safetensors: File too large" in result.stderr
    assert snapshot(tmp_path) == before


@pytest.fixture
def paused_run(kbit, tmp_path):
    """A kbit quantize --force that is stopped while it writes."""
    large = save_large(tmp_path / "large", layers=64, rows=2048, columns=4096)
    save(tmp_path / "out", OLD)
    process = kbit.start(
        "quantize", large, tmp_path / "out", "--force", stderr=subprocess.PIPE, text=True
    )
    while not (tmp_path / ".out.kbit-partial/new").exists():
        assert process.poll() is None
        time.sleep(0.001)
    process.send_signal(signal.SIGSTOP)
    yield process
    process.kill()
    process.communicate()


@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
def test_interrupt(paused_run, tmp_path, interrupt):
    paused_run.send_signal(interrupt)
    paused_run.send_signal(signal.SIGCONT)
    assert paused_run.wait() == 1
    assert "interrupted at 'layers." in paused_run.stderr.read()
    assert names(tmp_path) == ["large", "out"]
    assert load(tmp_path / "out") == OLD


def test_a_second_run_is_refused_until_the_first_is_killed(kbit, paused_run, tmp_path, source):
    rerun = ["quantize", source / "model.safetensors", tmp_path / "out", "--force"]
    assert "another process is writing" in kbit(*rerun, status=1).stderr
    paused_run.kill()
    paused_run.wait()
    assert load(tmp_path / "out") == OLD
    kbit(*rerun)
    assert names(tmp_path) == ["large", "out", "source"]
    assert small_tensors().keys() < load(tmp_path / "out").keys()


def test_a_source_that_changes_meanwhile(paused_run, tmp_path):
    os.truncate(tmp_path / "large", 100_000)
    paused_run.send_signal(signal.SIGCONT)
    assert paused_run.wait() == 1
    assert f"{tmp_path}/large " in paused_run.stderr.read()
    assert names(tmp_path) == ["large", "out"]


def test_progress_shows_only_on_a_terminal(kbit, tmp_path, source):
    assert kbit("quantize", source, tmp_path / "a").stderr == ""
    reader, terminal = os.openpty()
    assert kbit.start("quantize", source, tmp_path / "b", stderr=terminal).wait() == 0
    assert b"quantizing" in os.read(reader, 4096)
    os.close(reader)
    os.close(terminal)


def peak_memory(kbit, *arguments):
    """The high-water mark of the process itself; ru_maxrss would count pytest's pages too."""
    process = kbit.start(*arguments, "--backend", "cpu", stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        with open(f"/proc/{process.pid}/status") as status:
            text = status.read()
        if "VmHWM:" in text:
            peak = 1024 * int(text.split("VmHWM:")[1].split()[0])
        time.sleep(0.01)
    assert process.returncode == 0
    return peak


@pytest.mark.parametrize("layers", [6, 35], ids=["700MB", "4GB"])
def test_memory_bound(kbit, without_asan, tmp_path, layers):
    if layers > 6 and not os.environ.get("KBIT_TEST_LARGE"):
        pytest.skip("writes 5 GB: set KBIT_TEST_LARGE=1")
    rows, columns = 14336, 4096
    large = save_large(tmp_path / "large", layers, rows, columns)
    small, back = tmp_path / "small", tmp_path / "back"
    peaks = [
        peak_memory(kbit, "quantize", large, small),
        peak_memory(kbit, "dequantize", small, back),
        peak_memory(kbit, "inspect", small, "--against", large),
    ]
    small.unlink()
    back.unlink()
    print("peak MB of quantize, dequantize and inspect:", [peak // MB for peak in peaks])
    assert all(MB < peak <= 256 * MB + 2 * (2 * rows * columns) for peak in peaks)
