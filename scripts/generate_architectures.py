#!/usr/bin/env python3
"""Writes the checkpoint library's table from the installed transformers and diffusers.

Every class is built on the meta device with its default config. Given names, only those entries are
renewed. checkpoint/model/description.h explains an entry.
"""

import argparse
import copy
import importlib
import importlib.util
import json
import logging
import multiprocessing
import re
import sys
import textwrap
import warnings
from collections import Counter, defaultdict
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any

from default_configs import arguments_for

ROOT = Path(__file__).resolve().parents[1]
TABLE = ROOT / "checkpoint" / "model" / "architectures.inc"
LIBRARIES = ("transformers", "diffusers")
# The first of these that has a model type gives its usual class.
TASKS = ("IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM")
# A name is trusted in an unknown model if it is a plain linear layer in this share of its uses.
TRUSTED_SHARE = 0.9

Entry = dict[str, Any]


def describer(name: str) -> ModuleType:
    """A module of kbit._architectures from this tree, without the rest of the package."""
    if "_architectures" not in sys.modules:
        path = ROOT / "python" / "kbit" / "_architectures" / "__init__.py"
        spec = importlib.util.spec_from_file_location("_architectures", path)
        assert spec is not None
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"_architectures.{name}")


def transformers_names() -> list[str]:
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    return sorted(CONFIG_MAPPING_NAMES)


def diffusers_names() -> list[str]:
    import diffusers.models

    names = {*diffusers.models.__all__} & {*diffusers.__all__}
    return sorted(name for name in names if name[0].isupper() and name != "ModelMixin")


def is_abstract(model_class: Any) -> bool:
    return "pretrained" in model_class.__name__.lower()


def classes_of(model_type: str) -> list[Any]:
    import transformers
    from transformers.models.auto import modeling_auto

    config_class = transformers.CONFIG_MAPPING[model_type]
    usual = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in TASKS]
    tables = [*usual, *sorted(name for name in vars(modeling_auto) if name.endswith("ING_NAMES"))]
    names: list[str] = []
    for table in tables:
        listed = getattr(modeling_auto, table).get(model_type, ()) if "MODEL" in table else ()
        names += [listed] if isinstance(listed, str) else listed
    classes = [getattr(transformers, name, None) for name in names]
    module_name = config_class.__module__.replace(".configuration_", ".modeling_")
    if importlib.util.find_spec(module_name):
        module = importlib.import_module(module_name)
        members = [getattr(module, name) for name in sorted(module.__all__)]
        classes += [cls for cls in members if getattr(cls, "config_class", None) is config_class]
    return [cls for cls in dict.fromkeys(classes) if cls and not is_abstract(cls)]


def surveys_of(name: str) -> list[Any]:
    survey = describer("survey")
    if name not in transformers_names():
        import diffusers

        return [survey.survey_diffusers(getattr(diffusers, name), arguments_for(name))]
    import transformers

    config = transformers.CONFIG_MAPPING[name](**arguments_for(name))
    surveys = []
    for model_class in classes_of(name):
        try:
            surveys.append(survey.survey_transformers(model_class, copy.deepcopy(config)))
        except Exception as error:
            print(f"{model_class.__name__}: {error!r:.200}", file=sys.stderr)
    return surveys


def make_entry(name: str) -> tuple[str, Entry | None]:
    """None if nothing can be built from the defaults, which any error may mean."""
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"):
        try:
            surveys = [survey for survey in surveys_of(name) if survey.kinds]
        except Exception as error:
            print(f"{name}: {error!r:.200}", file=sys.stderr)
            surveys = []
    logging.disable(logging.NOTSET)
    return name, describer("description").describe(surveys) if surveys else None


def last_name(ending: str) -> str:
    return re.sub(r"^.*\.(?=[^\d#])", "", ending)


def vocabulary(entries: list[Entry]) -> Entry:
    """What a path's last name says where nothing else is known, and the longer exceptions."""
    uses: dict[str, Counter[bool]] = defaultdict(Counter)
    for entry in entries:
        seen = set()
        for kind, words in entry["kinds"].items():
            is_linear = kind in ("linear", "conv1d", "float32")
            for word in words.split() if kind != "experts" else ():
                seen |= {(word, is_linear), (last_name(word), is_linear)}
        for word, is_linear in seen:
            uses[word][is_linear] += 1
    safe = {word for word, count in uses.items() if count[True] >= TRUSTED_SHARE * count.total()}
    trusted = {word for word in safe if word == last_name(word) and "weight" not in word}
    doubtful = {word for word in uses.keys() - safe if last_name(word) in {word} | trusted}
    return {"trusted": " ".join(sorted(trusted)), "doubtful": " ".join(sorted(doubtful))}


def format_entry(name: str, entry: Entry) -> str:
    lines = []
    for key, value in entry.items():
        if isinstance(value, dict):
            members = (f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in value.items())
            lines.append(f' "{key}": {{\n' + ",\n".join(members) + "}")
        else:
            lines.append(f' "{key}": {json.dumps(value)}')
    return f'ARCHITECTURE("{name}", {{\n' + ",\n".join(lines) + "})\n"


def format_table(entries: dict[str, Entry | None]) -> str:
    versions = " and ".join(f"{library} {version(library)}" for library in LIBRARIES)
    built = {name: entry for name, entry in sorted(entries.items()) if entry}
    unbuilt = " ".join(sorted(entries.keys() - built.keys()))
    wrapped = textwrap.fill(unbuilt, 100, break_on_hyphens=False)
    return (
        f"/* Generated by scripts/{Path(__file__).name} from {versions}. */\n"
        f"/* Without a matrix, or not to be built from their defaults:\n{wrapped} */\n"
        + format_entry("*", vocabulary(list(built.values())))
        + "".join(format_entry(name, entry) for name, entry in built.items())
    )


def read_table() -> dict[str, Entry | None]:
    text = TABLE.read_text()
    found = re.findall(r'^ARCHITECTURE\("([^"*]+)", (.*?)\)$', text, re.MULTILINE | re.DOTALL)
    unbuilt = text.partition("defaults:")[2].partition("*/")[0].split()
    return dict.fromkeys(unbuilt) | {name: json.loads(entry) for name, entry in found}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types, or classes of diffusers")
    parser.add_argument("--jobs", type=int, help="processes (default: one for each core)")
    options = parser.parse_args()
    entries = read_table() if options.names else {}
    names = options.names or transformers_names() + diffusers_names()
    with multiprocessing.Pool(options.jobs) as pool:
        for count, (name, entry) in enumerate(pool.imap_unordered(make_entry, names), 1):
            entries[name] = entry
            print(f"{count} of {len(names)}: {name}", file=sys.stderr)
    TABLE.write_text(format_table(entries))


if __name__ == "__main__":
    main()
