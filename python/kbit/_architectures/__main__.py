"""Prints the description of the model in a folder, or nothing if its class cannot be built."""

import contextlib
import json
import os
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def survey_folder(folder: Path, settings: dict[str, Any]) -> Any:
    from .survey import survey_diffusers, survey_transformers

    if "model_type" not in settings:
        import diffusers

        return survey_diffusers(getattr(diffusers, settings["_class_name"]), settings)
    import transformers

    transformers.logging.set_verbosity_error()
    # A folder's own code is never run.
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return survey_transformers(getattr(transformers, settings["architectures"][0]), config)


def main(folder: Path) -> None:
    try:
        settings = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
    except (OSError, ValueError):
        return
    library = "transformers" if "model_type" in settings else "diffusers"
    names_a_class = settings.get("architectures") or settings.get("_class_name")
    if not names_a_class or not find_spec(library) or not find_spec("torch"):
        return
    # Some configs would fetch that of a backbone.
    os.environ["HF_HUB_OFFLINE"] = "1"
    warnings.simplefilter("ignore")
    from .description import describe

    try:
        with contextlib.redirect_stdout(sys.stderr):
            description = describe([survey_folder(folder, settings)])
    except Exception as error:  # configs and classes raise errors of every kind
        reason = str(error).strip().partition("\n")[0]
        print(f"kbit: {library} cannot build this model: {reason!a:.200}", file=sys.stderr)
        return
    print(json.dumps(description | {"kinds": description.get("kinds", {})}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
