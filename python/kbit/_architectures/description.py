"""Makes one description out of the surveys of a model type's classes."""

from typing import Any

from .survey import Survey
from .templates import condense_kinds, condense_renames


def inner_kinds(survey: Survey) -> dict[str, str]:
    """By the paths without the base model's prefix, which all classes of a type share."""
    return {path.removeprefix(f"{survey.prefix}."): kind for path, kind in survey.kinds.items()}


def class_facts(survey: Survey, usual: Survey, shared_kinds: dict[str, str]) -> dict[str, Any]:
    kinds = inner_kinds(survey)
    differs = any(shared_kinds[path] != kind for path, kind in kinds.items())
    # The library spares the usual class's head in every class, which the loader may not.
    has_other_head = any(path in survey.kinds for path in {*usual.heads} - {*survey.heads})
    return {
        "prefix": survey.prefix,
        "kinds": condense_kinds(shared_kinds | kinds if differs else shared_kinds),
        "renames": condense_renames(survey.renames, survey.prefix),
        "heads": " ".join(survey.heads),
        "tied_to": survey.tied_to,
        "experts": survey.experts,
        "last": survey.last,
        "dense": " ".join(sorted(survey.dense)),
        "dense_in_int8": " ".join(sorted(survey.dense_in_int8)),
        "explicit": survey.explicit or has_other_head,
    }


def describe(surveys: list[Survey]) -> dict[str, Any]:
    """The first survey is that of the type's usual class."""
    shared_kinds: dict[str, str] = {}
    for survey in reversed(surveys):
        shared_kinds |= inner_kinds(survey)
    usual = class_facts(surveys[0], surveys[0], shared_kinds)
    groups: dict[str, tuple[list[str], dict[str, Any]]] = {}
    for survey in surveys:
        facts = usual if survey is surveys[0] else class_facts(survey, surveys[0], shared_kinds)
        changes = {key: value for key, value in facts.items() if value != usual[key]}
        groups.setdefault(repr(changes), ([], changes))[0].append(survey.name)
    classes = {" ".join(names): changes for names, changes in groups.values()}
    return {key: value for key, value in usual.items() if value} | {"classes": classes}
