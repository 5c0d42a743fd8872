"""python -m kbit: the doctor, with PyTorch and bitsandbytes. With a subcommand, the command."""

import argparse
import contextlib
import json
import platform
import subprocess
import sys
from typing import Any

from kbit import _command

PROBE_SECONDS = 180
_BUILD_FOR_VENDOR = {"nvidia": "cuda", "amd": "rocm", "intel": "xpu"}
_NAMES = {"cuda": "CUDA", "rocm": "ROCm", "xpu": "XPU", "cpu": "CPU"}
_VENDOR_NAMES = {"nvidia": "NVIDIA", "amd": "AMD", "intel": "Intel"}


def probe() -> dict[str, Any]:
    """In a child, since importing PyTorch or running a kernel can crash or hang."""
    found: dict[str, Any] = {"version": platform.python_version()}
    found.update(
        torch=None,
        bitsandbytes=None,
        transformers=None,
        step=None,
        error=None,
        warnings=[],
        profiles=[],
    )
    try:
        command = [sys.executable, "-m", "kbit._probe"]
        child = subprocess.run(command, capture_output=True, timeout=PROBE_SECONDS)
        output = child.stdout
        if child.returncode:
            last = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            found["error"] = f"the check ended with status {child.returncode}: {last}"
    except subprocess.TimeoutExpired as late:
        output = late.stdout or b""
        found["error"] = f"the check did not finish in {PROBE_SECONDS} s"
    for line in output.splitlines():
        # Libraries print lines of their own.
        with contextlib.suppress(ValueError, TypeError):
            found.update(json.loads(line))
    return found


def build_warnings(pytorch: dict[str, Any] | None, gpus: list[dict[str, Any]]) -> list[str]:
    vendors = sorted({gpu["vendor"] for gpu in gpus} & _BUILD_FOR_VENDOR.keys())
    if not pytorch or pytorch["build"] in map(_BUILD_FOR_VENDOR.get, vendors):
        return []
    return [
        f"PyTorch is a {_NAMES[pytorch['build']]} build, which cannot use this machine's "
        f"{_VENDOR_NAMES[vendor]} GPU; install its {_NAMES[_BUILD_FOR_VENDOR[vendor]]} build"
        for vendor in vendors
    ]


def print_findings(found: dict[str, Any]) -> None:
    pytorch, bnb, step = found["torch"], found["bitsandbytes"], found["step"]
    absent = "unknown" if found["error"] else "not installed"
    rows = {"Python": found["version"], "PyTorch": absent, "bitsandbytes": absent}
    if pytorch:
        build, devices = _NAMES[pytorch["build"]], ", ".join(pytorch["devices"])
        rows["PyTorch"] = f"{pytorch['version']}, {build} build; devices: {devices}"
    if bnb:
        served = f"served on {', '.join(bnb['served'])}" if bnb["served"] else "not served"
        rows["bitsandbytes"] = f"{bnb['version']}, {served}"
        rows["Patches"] = ", ".join(bnb["patches"]) or "none"
    features = found["transformers"]["features"] if found["transformers"] else {}
    if features:
        in_force = ", ".join(name for name, reason in features.items() if reason is None)
        rows["transformers"] = (
            f"{found['transformers']['version']}, with {in_force or 'no feature'}"
        )
    if step:
        outcome = "ok" if step["ok"] else f"failed: {step['error']}"
        rows["8-bit AdamW"] = f"one step on {step['device']} through {step['through']}: {outcome}"
    if profiles := found["profiles"]:
        defaults = "the defaults, until `python -m kbit tune` is run"
        rows["Routes"] = "; ".join(
            f"{it['device']} follows {it['path'] or defaults}" for it in profiles
        )
    print()
    for name, text in rows.items():
        print(f"{name + ':':14}{text}")
    for name, reason in ((bnb["skipped_patches"] if bnb else {}) | features).items():
        if reason:
            print(f"note: {name} is not in force, as {reason}")
    faults = [it["warning"] for it in profiles if it["warning"]]
    for warning in found["warnings"] + (bnb["warnings"] if bnb else []) + faults:
        print(f"warning: {warning}")
    if found["error"]:
        print(f"error: {found['error']}")


def main() -> int:
    if sys.argv[1:] and (sys.argv[1] == "--version" or not sys.argv[1].startswith("-")):
        _command.main()
    parser = argparse.ArgumentParser(prog="python -m kbit", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    as_json = parser.parse_args().json

    doctor = [_command.command_path(), "doctor"]
    if not as_json:
        subprocess.run(doctor)
    output = subprocess.run([*doctor, "--json"], capture_output=True)
    try:
        report = json.loads(output.stdout)
    except ValueError:
        sys.exit(f"kbit doctor failed: {output.stderr.decode(errors='replace').strip()}")
    found = report["python"] = probe()
    found["warnings"] += build_warnings(found["torch"], report["gpus"])
    stepped = found["step"] is None or found["step"]["ok"]
    report["ok"] = report["ok"] and stepped and not found["error"]
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_findings(found)
    return 0 if report["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
