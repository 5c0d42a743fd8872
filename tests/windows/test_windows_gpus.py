"""The doctor on a stand-in dxgi.dll, and the hip plugin on the stand-in runtime."""

import json

import pytest

HALO = "1002 1586 512 64000 u AMD Radeon™ 8060S;"
CARD = "1002 744c 24000 32000 d AMD Radeon RX 7900 XTX;"
GEFORCE = "10de 2684 24000 32000 o NVIDIA GeForce RTX 4090;"
NOT_GPUS = "1414 8c 0 32000 s Basic Render Driver;1002 1 0 1 s Software;15ad 405 4 8 d VMware;"
MEMORY = ("unified", "memory_dedicated", "memory_shared", "memory_total", "advised_budget")
MB = 10**6


def test_gpus_and_their_memory(kbit):
    report = kbit.json("doctor", env={"STAND_IN_ADAPTERS": HALO + NOT_GPUS + CARD + GEFORCE})
    halo, card, geforce = report["gpus"]
    assert [halo[key] for key in MEMORY] == [True, 512 * MB, 64000 * MB, 64000 * MB, 51200 * MB]
    assert [card[key] for key in MEMORY] == [False, 24000 * MB, 32000 * MB, 24000 * MB, 21600 * MB]
    assert (halo["name"], halo["pci_id"]) == ("AMD Radeon™ 8060S", "1002:1586")
    assert halo["driver_version"] == "32.0.21025.4002"
    assert not halo["preferred"] and geforce["unified"] is None
    assert geforce["findings"][0]["reason"] == "kbit has no cuda plugin for this system"


def test_gpu_present_runtime_missing(kbit, windows, folder):
    text = kbit("doctor", env={"STAND_IN_ADAPTERS": CARD, "HIP_PATH": windows.path(folder)}).stdout
    assert "AMD Radeon RX 7900 XTX, discrete" in text
    assert "24.0 GB dedicated, 32.0 GB shared" in text
    assert "finding  GPU present, runtime missing: no amdhip64 DLL" in text
    assert f"HIP_PATH ({windows.path(folder)})" in text
    assert text.endswith("Selected: cpu:0\n")


def test_without_a_gpu_none_is_said_to_be_present(kbit):
    text = kbit("doctor", env={"STAND_IN_ADAPTERS": NOT_GPUS}).stdout
    assert "GPUs that the system shows: none" in text and "GPU present" not in text


@pytest.fixture
def with_runtime(windows, hip_sdk):
    return {"HIP_PATH": windows.path(hip_sdk), "STAND_IN_ADAPTERS": CARD + HALO}


def test_a_device_is_listed_under_its_gpu(kbit, with_runtime):
    report = kbit.json("doctor", env=with_runtime)
    card, halo = report["gpus"]
    assert (card["devices"], halo["devices"], halo["findings"]) == ([], ["hip:0"], [])
    assert (halo["arch"], halo["bus_id"]) == ("gfx1151", "0000:c5:00.0")
    (device,) = next(entry for entry in report["plugins"] if entry["name"] == "hip")["devices"]
    assert device["memory_total"] == 64000 * MB  # the runtime says 512 MiB
    assert report["selected"] == "hip:0"


def test_a_runtime_that_lacks_a_dll_is_broken_and_not_missing(kbit, with_runtime, hip_sdk):
    (hip_sdk / "bin/libfibers.dll").unlink()
    (finding,) = kbit.json("doctor", env=with_runtime)["gpus"][0]["findings"]
    assert finding["reason"].startswith("runtime broken: ")
    assert "amdhip64_6.dll cannot be loaded: a DLL that it needs is missing" in finding["reason"]


def test_a_remedy_is_in_the_words_of_cmd(kbit, with_runtime):
    env = with_runtime | {"STAND_IN_GPUS": "gfx1151", "HIP_VISIBLE_DEVICES": "-1"}
    assert "run: set HIP_VISIBLE_DEVICES=\n" in kbit("doctor", env=env).stdout


@pytest.mark.parametrize("fault", ["load", "wave64"])
def test_the_remedy_for_a_code_object_is_in_the_words_of_cmd(kbit, with_runtime, fault):
    env = with_runtime | {"STAND_IN_GPUS": "gfx1151", "STAND_IN_FAULT": fault}
    (hip,) = (p for p in kbit.json("doctor", env=env)["plugins"] if p["name"] == "hip")
    assert "`set HSA_OVERRIDE_GFX_VERSION=`" in hip["remedy"]
    assert "unset" not in hip["remedy"]


def test_hip_passes_the_check(hip_check):
    output, errors = hip_check.communicate(timeout=1200)
    assert (hip_check.returncode, errors) == (0, ""), output
    report = json.loads(output)
    assert (report["device"], report["failed"], report["skipped"]) == ("hip:0", 0, [])
    assert any(row["kernel"].startswith("matrix") for row in report["kernels"])
