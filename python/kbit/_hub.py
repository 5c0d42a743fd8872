"""Downloads a model that is named as on the Hugging Face hub. cli/support/hub.c reads the cache."""

import errno
import glob
import importlib.util
import os
import re
import sys
from pathlib import Path, PurePosixPath

_PART = r"\w[\w.-]*"
_NAME = re.compile(rf"((?:{_PART}/)?{_PART})(?:@({_PART}(?:/{_PART})*))?", re.ASCII)
_OTHER_WEIGHTS = re.compile(
    r"\.(bin|gguf|pth?|ckpt|h5|msgpack|ot|onnx|onnx_data|tflite|nemo|npz)(\.index\.json)?$"
)
_VARIANT = re.compile(r"\.(fp16|bf16|fp32|non_ema)[.-]")
_SETTINGS = ("config.json", "model_index.json", "adapter_config.json")


class HubError(Exception):
    """Its text has the cause and the remedy."""


def is_hub_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text)) and ".safetensors" not in text and not os.path.lexists(text)


def can_download() -> bool:
    return importlib.util.find_spec("huggingface_hub") is not None


def wanted_files(names: list[str]) -> list[str]:
    """Repositories often hold the same weights several times, in other formats and precisions."""
    folders: dict[PurePosixPath, list[str]] = {}
    for name in names:
        folders.setdefault(PurePosixPath(name).parent, []).append(name)
    is_pipeline = "model_index.json" in names
    wanted = []
    for folder, files in folders.items():
        others = [name for name in files if _OTHER_WEIGHTS.search(name)]
        weights = [name for name in files if ".safetensors" in name]
        rest = [name for name in files if name not in {*others, *weights}]
        usual = [n for n in weights if not _VARIANT.search(n) and not n.startswith("consolidated")]
        if is_pipeline and not folder.parts:
            wanted += rest
        elif is_pipeline or not folder.parts:
            wanted += rest + (usual or weights)
        elif re.match(r"\d+_", folder.name):  # a stage of a sentence-transformers model
            wanted += rest + (weights or others)
        elif not others and not weights:
            wanted += rest
    return wanted


def _download(name: str, revision: str | None) -> str:
    import huggingface_hub as hub
    from huggingface_hub.utils import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    files = hub.model_info(name, revision=revision, timeout=30).siblings or []
    wanted = wanted_files([file.rfilename for file in files])
    if not any(file.endswith(".safetensors") for file in wanted):
        raise HubError(
            f"{name} has no safetensors on the hub: load it in transformers, write it with "
            "save_pretrained, and give that folder"
        )
    patterns = [glob.escape(file) for file in wanted]
    return str(hub.snapshot_download(name, revision=revision, allow_patterns=patterns))


def _cached(name: str, revision: str | None) -> str | None:
    import huggingface_hub as hub

    for settings in _SETTINGS:
        path = hub.try_to_load_from_cache(name, settings, revision=revision)
        if isinstance(path, str) and any(Path(path).parent.rglob("*.safetensors")):
            return os.path.dirname(path)
    return None


def _explain(error: Exception, name: str, revision: str | None) -> str:
    from huggingface_hub import constants, errors

    # A download wraps the first failure in a complaint about the cache.
    while isinstance(error, errors.LocalEntryNotFoundError) and isinstance(
        error.__cause__, Exception
    ):
        error = error.__cause__
    page = f"{constants.ENDPOINT}/{name}"
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated: ask for access at {page}, and then run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision '{revision or 'main'}': see {page}"
    if isinstance(error, ValueError) or status in (401, 403, 404):
        name += f"@{revision}" if revision else ""
        return (
            f"{name} is no file or folder, and the hub offers no model of that name. Check its "
            "spelling, or run `hf auth login` if it is private"
        )
    if constants.HF_HUB_OFFLINE:
        return f"{name} cannot be downloaded while HF_HUB_OFFLINE is set: unset it"
    reason = str(error).partition("\n")[0] or type(error).__name__
    if isinstance(error, OSError) and error.filename or getattr(error, "errno", 0) == errno.ENOSPC:
        return f"cannot store {name} in the cache ({reason}): set HF_HOME to another folder"
    return (
        f"cannot download {name} from {constants.ENDPOINT} ({reason}). Check the network, or "
        f"run `hf download {name} --local-dir FOLDER` on another machine and give that folder"
    )


def fetch_for_command(text: str) -> str:
    """Keeps the name where the command will find it in the cache, so that its messages show it."""
    from huggingface_hub import constants

    folder = fetch(text)
    os.environ["HF_HUB_CACHE"] = constants.HF_HUB_CACHE
    usual = ("model.safetensors", "model.safetensors.index.json")
    return text if any(Path(folder, name).exists() for name in usual) else folder


def fetch(text: str) -> str:
    """Gives the model's folder. Where the hub fails, a cached copy serves."""
    from huggingface_hub import constants

    name, _, given = text.partition("@")
    revision = given or None
    try:
        return _download(name, revision)
    except HubError:
        raise
    except (
        Exception
    ) as error:  # its releases use different HTTP libraries, each with its own errors
        reason = _explain(error, name, revision)
        folder = None if isinstance(error, ValueError) else _cached(name, revision)
        if not folder:
            raise HubError(reason) from error
        if not constants.HF_HUB_OFFLINE:
            print(
                f"kbit: warning: using the cached {name}, since the hub did not serve it",
                file=sys.stderr,
            )
        return folder
