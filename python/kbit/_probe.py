"""The doctor's child process: prints one JSON object for each finding, as soon as it has it."""

import contextlib
import importlib.util
import json
import logging
import os
import tempfile
from importlib import metadata
from typing import Any

from _kbit_startup import PEFT_LAYERS, extends_transformers

STEP_VALUES = 8192
# AdamW from p = g = 1 gives 1 * (1 - lr * decay) - lr.
LR, DECAY, EXPECTED, TOLERANCE = 0.1, 0.5, 0.85, 1e-4


def tell(**findings: Any) -> None:
    print(json.dumps(findings), flush=True)


def describe_torch() -> dict[str, Any]:
    import torch

    from kbit._frameworks.pytorch import gpu_backend

    builds = {
        "rocm": gpu_backend() == "hip",
        "cuda": torch.version.cuda,
        "xpu": getattr(torch.version, "xpu", None),
        "cpu": True,
    }
    devices = [name for name in ("cuda", "xpu") if getattr(torch, name).is_available()]
    return {
        "version": str(torch.__version__),
        "build": next(name for name, present in builds.items() if present),
        "devices": [*devices, "cpu"],
    }


def describe_profiles(kinds: list[str]) -> list[dict[str, Any]]:
    import torch

    from kbit import Error
    from kbit._frameworks.pytorch import place_of
    from kbit.torch import _profile

    found = []
    for kind in set(kinds) - {"cpu"}:
        for index in range(getattr(torch, kind).device_count()):
            with contextlib.suppress(Error):
                device = place_of(torch.device(kind, index)).device
                limits, fault = _profile.load(device)
                path = str(_profile.path_of(device)) if limits else None
                found.append({"device": device.id, "path": path, "warning": fault})
    return found


def describe_bitsandbytes() -> dict[str, Any]:
    import bitsandbytes  # noqa: F401

    from kbit.bnb import is_enabled, status

    # Its patch waits for this import.
    with contextlib.suppress(Exception):
        importlib.import_module(PEFT_LAYERS)
    notes = status.warnings if is_enabled() else ["KBIT_BNB turns kbit off; to use it, unset that"]
    return {
        "version": metadata.version("bitsandbytes"),
        "served": sorted(status.devices) if status.operators else [],
        "patches": status.patches,
        "skipped_patches": status.skipped,
        "warnings": notes,
    }


def describe_transformers() -> dict[str, Any]:
    from kbit.transformers import _features, status

    # Each feature waits for one of these imports. unsloth's writes to the current folder.
    start = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in _features.listed() if extends_transformers() else ():
            with contextlib.suppress(Exception):
                importlib.import_module(_features.FEATURES[name])
        os.chdir(start)
    return {"version": metadata.version("transformers"), "features": status()}


def take_step(device: str, with_bitsandbytes: bool) -> dict[str, Any]:
    import torch

    import kbit

    step: dict[str, Any] = {
        "device": device,
        "through": "bitsandbytes" if with_bitsandbytes else "kbit",
    }
    try:
        param = torch.ones(STEP_VALUES, device=device, requires_grad=True)
        param.sum().backward()
        if with_bitsandbytes:
            from bitsandbytes.optim import AdamW8bit

            AdamW8bit([param], lr=LR, weight_decay=DECAY).step()
        else:
            options = kbit.StepOptions(lr=LR, weight_decay=DECAY)
            kbit.optimizer_step([param], [param.grad], [kbit.optimizer_state(param)], 1, options)
        values = param.detach()
        step["ok"] = bool((values - EXPECTED).abs().max() < TOLERANCE)
        if not step["ok"]:
            step["error"] = f"it gave {float(values[0]):.6g}, not {EXPECTED}"
    except Exception as error:
        step.update(ok=False, error=f"{type(error).__name__}: {error}")
    return step


def main() -> None:
    # The report holds these warnings.
    logging.getLogger("kbit").disabled = True
    if not importlib.util.find_spec("torch"):
        return
    pytorch = describe_torch()
    tell(torch=pytorch)
    has_bitsandbytes = bool(importlib.util.find_spec("bitsandbytes"))
    if has_bitsandbytes:
        tell(bitsandbytes=describe_bitsandbytes())
    tell(step=take_step(pytorch["devices"][0], has_bitsandbytes))
    tell(profiles=describe_profiles(pytorch["devices"]))
    if importlib.util.find_spec("transformers"):
        tell(transformers=describe_transformers())


if __name__ == "__main__":
    main()
