"""The table of architectures is what its script would make of the installed libraries."""

import random
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "scripts"))

import generate_architectures as generator

RENEW = "run scripts/generate_architectures.py"
ENTRIES = generator.read_table()
# Renamed, stacked and cut weights, and diffusers; then any others.
SAMPLE = ["llava", "mixtral", "gpt_oss", "hrm_text", "FluxTransformer2DModel"]
SAMPLE += random.Random(18).sample(sorted(ENTRIES), 8)


def test_it_is_for_these_versions():
    assert generator.format_table(ENTRIES) == generator.TABLE.read_text(), RENEW


def test_it_has_every_type():
    assert ENTRIES.keys() == {*generator.transformers_names(), *generator.diffusers_names()}, RENEW


@pytest.mark.parametrize("name", SAMPLE)
def test_an_entry_is_fresh(name):
    assert generator.make_entry(name) == (name, ENTRIES[name]), RENEW


@pytest.mark.parametrize("seed", range(20))
def test_condensed_renames_give_every_path(seed):
    templates = generator.describer("templates")
    choose = random.Random(seed).choice

    def path():
        return ".".join(choose(["a", "b", "c_1", "0", "12"]) for _ in range(choose([1, 2, 3, 4])))

    renames = {f"x.{path()}": f"y.{path()}" for _ in range(12)}
    rules = templates.condense_renames(renames, "")
    for stored, loaded in renames.items():
        results = {start: templates.apply_rule(start, rules[start], stored) for start in rules}
        longest = max((start for start in rules if results[start]), key=lambda s: s.count("."))
        assert results[longest] == loaded
