"""Builds one class on the meta device, and notes what its library does to each stored tensor."""

import contextlib
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from .templates import template

WEIGHT = ".weight"
SAMPLED_LAYERS = 5


@dataclass
class Survey:
    """Paths are those of the loaded model, but for the keys of `renames`."""

    name: str
    prefix: str = ""
    kinds: dict[str, str] = field(default_factory=dict)
    renames: dict[str, str] = field(default_factory=dict)
    heads: list[str] = field(default_factory=list)
    last: str = ""
    tied_to: str = ""
    experts: str = ""
    dense: set[str] = field(default_factory=set)
    dense_in_int8: set[str] = field(default_factory=set)
    explicit: bool = False


def other_kind(module: Any) -> str:
    if isinstance(module, torch.nn.Embedding):
        return "embedding"
    return "router" if re.search("Router|Gate$|Gating", type(module).__name__) else "other"


def matrix_owners(model: Any) -> dict[str, Any]:
    return {
        path: module
        for path, module in model.named_modules(remove_duplicate=False)
        if getattr(getattr(module, "weight", None), "ndim", 0) == 2
    }


def survey_diffusers(model_class: Any, config: dict[str, Any]) -> Survey:
    with torch.device("meta"):
        model = model_class.from_config(config)
    survey = Survey(model_class.__name__)
    kept = model._keep_in_fp32_modules or []
    for path, module in matrix_owners(model).items():
        if not isinstance(module, torch.nn.Linear):
            survey.kinds[path] = other_kind(module)
        elif any(key in (path, path.rpartition(".")[2]) or f"{key}." in path for key in kept):
            survey.kinds[path] = "float32"
        else:
            survey.kinds[path] = "linear"
    return survey


def generalized(chosen: list[str], paths: list[str]) -> set[str]:
    """The chosen paths as templates, where those would catch no other of the paths."""
    others = {template(path) for path in set(paths) - set(chosen)}
    return {path if template(path) in others else template(path) for path in chosen}


def note_kinds(model: Any, survey: Survey) -> None:
    from transformers.pytorch_utils import Conv1D
    from transformers.quantizers.base import get_keys_to_not_convert
    from transformers.quantizers.quantizers_utils import should_convert_module

    owners = matrix_owners(model)
    float32 = list(model._keep_in_fp32_modules or [])
    for path, module in owners.items():
        if type(module) is not torch.nn.Linear and not isinstance(module, Conv1D):
            survey.kinds[path] = other_kind(module)
        elif not should_convert_module(path, float32):
            survey.kinds[path] = "float32"
        else:
            survey.kinds[path] = "conv1d" if isinstance(module, Conv1D) else "linear"
    layers = [path for path, kind in survey.kinds.items() if kind in ("linear", "conv1d")]
    output = model.get_output_embeddings()
    if output is not None:
        survey.heads = [path for path in layers if owners[path] in output.modules()]
    layers = [path for path in layers if path not in survey.heads]

    # transformers spares the last parameter, so its layer stays dense unless it has a bias.
    last = [name for name, _ in model.named_parameters()][-1].rpartition(".")[0]
    defaults = get_keys_to_not_convert(model)
    if last in layers and last not in {key.removesuffix(WEIGHT) for key in tied_names(model)}:
        survey.last = template(last)
        layers.remove(last)
    spared = [path for path in layers if not should_convert_module(path, defaults)]
    # A module that is known by two paths is replaced under the first only.
    uses = Counter(id(module) for module in owners.values())
    spared += [path for path in layers if uses[id(owners[path])] > 1]
    # The loader takes the first "weight" in a name for the start of the scales' suffix.
    spared += [path for path in layers if "weight" in path]
    survey.dense = generalized(spared, layers)

    # Tying, which is up to the config, adds the embeddings' path to the defaults.
    ties = model._tied_weights_keys or {}
    sources = [name.removesuffix(WEIGHT) for name in ties.values()]
    survey.explicit = any(not should_convert_module(path, sources) for path in layers)
    if len(survey.heads) == 1 and list(ties) == [survey.heads[0] + WEIGHT]:
        survey.tied_to = sources[0]


def tied_names(model: Any) -> set[str]:
    return {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}


def sample_of(state: dict[str, Any]) -> dict[str, Any]:
    """Layers repeat, so the first few with each name are enough."""
    seen: Counter[str] = Counter()
    sample = {}
    for name, tensor in state.items():
        key = re.sub(r"\.\d+\.", ".", name, count=1)
        seen[key] += 1
        if seen[key] <= (SAMPLED_LAYERS if tensor.ndim < 3 else 2):
            sample[name] = tensor
    return sample


def stored_forms(model: Any, state: dict[str, Any], rules: list[Any]) -> list[dict[str, Any]]:
    """The tensors as save_pretrained names them, and then as other files may."""
    from transformers.core_model_loading import PrefixChange, revert_weight_conversion

    saved = [rule for rule in rules if not isinstance(rule, PrefixChange)]
    # Reverting every rule may also rename parts that the published files never named otherwise.
    of_starts = [
        rule for rule in saved if rule.source_patterns[0].startswith(("^", "language_model"))
    ]
    forms = []
    for chosen in [saved, *(other for other in (rules, of_starts) if 0 < len(other) != len(saved))]:
        model._weight_conversions = chosen
        form = revert_weight_conversion(model, dict(state))
        forms.append({n: t for n, t in form.items() if not re.search(r"experts\.(\d\d|[2-9])", n)})
    return [*forms, state]


def note_stored_names(model: Any, survey: Survey) -> None:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    rules = get_model_conversion_mapping(model, add_legacy=False)
    if not rules:
        return
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    state = model.state_dict()

    def renamed(name: str) -> str:
        return str(rename_source_key(name, renamings, [])[0])

    def follows(stored: str, suffix: str) -> bool:
        """Whether the tensor with that suffix reaches the same module as the codes."""
        return renamed(stored + suffix) == renamed(stored + WEIGHT).removesuffix(WEIGHT) + suffix

    forms = stored_forms(model, sample_of(state), rules)
    for name, tensor in {name: tensor for form in forms for name, tensor in form.items()}.items():
        target, pattern = rename_source_key(name, renamings, converters, survey.prefix, state)
        # The loader falls back on a name as it is, but not for the scales, which it never has.
        falls_back = target not in state and name in state
        if falls_back:
            target, pattern = name, None
        if target not in state:
            continue
        stored, _, leaf = name.rpartition(".")
        path = target.rpartition(".")[0]
        is_layer = target.endswith(WEIGHT) and survey.kinds.get(path) in ("linear", "conv1d")
        if pattern:
            # Codes cannot be cut, joined or permuted as they load.
            rule = next(rule for rule in converters if pattern in rule.source_patterns)
            first = rule.target_patterns[0].replace("\\", "")
            for part in rule.target_patterns if is_layer else []:
                sibling = part.replace("\\", "").join(target.rsplit(first, 1))
                survey.dense.add(template(sibling.removesuffix(WEIGHT)))
            if state[target].ndim == 3 and len(rule.target_patterns) > 1 and "experts" in name:
                survey.experts = "dense"  # one list of experts is dealt out to several modules
            path = renamed(name).rpartition(".")[0]
            if tensor.ndim == 2 and leaf == "weight":
                survey.kinds.setdefault(path, "experts" if state[target].ndim == 3 else "other")
            if leaf == "weight":
                survey.renames.setdefault(stored, path)
            continue
        if leaf not in ("weight", "bias"):
            survey.renames[name] = target
        elif stored and path and target.endswith(f".{leaf}"):
            survey.renames[stored] = path
        if is_layer and falls_back and name in forms[0]:
            survey.dense.add(template(path))
        elif is_layer and name != target:
            if leaf != "weight" or not follows(stored, f"{WEIGHT}.absmax"):
                survey.dense.add(template(path))
            elif not follows(stored, ".SCB"):
                survey.dense_in_int8.add(template(path))


def experts_layout(model: Any, survey: Survey) -> str:
    """Experts load in 4 bits if they are behind transformers' interface, or if it replaces them."""
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    if any(".experts." in name for name in model.all_tied_weights_keys):
        return "dense"
    for module in model.modules():
        if type(module).__name__ in MODULES_TO_PATCH_FOR_QUANTIZATION:
            return "linear"
        if hasattr(module, "has_gate") and hasattr(module, "is_transposed"):
            if "experts" in survey.kinds.values():
                return "separate"
            return "transposed" if module.is_transposed else "stacked"
    return ""


def survey_transformers(model_class: Any, config: Any) -> Survey:
    from transformers import initialization

    with contextlib.ExitStack() as stack:
        for context in model_class.get_init_context(torch.float32, False, False, None):
            stack.enter_context(context)
        stack.enter_context(initialization.no_init_weights())
        model = model_class(config)
    survey = Survey(model_class.__name__, model.base_model_prefix)
    note_kinds(model, survey)
    note_stored_names(model, survey)
    survey.experts = survey.experts or experts_layout(model, survey)
    return survey
