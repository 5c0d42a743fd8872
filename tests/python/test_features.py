"""How kbit.transformers is switched on. A package of empty modules stands in for transformers."""

import pytest

SCRIPT = """
import sys
assert "kbit" not in sys.modules
import transformers
print("kbit" in sys.modules)
import kbit.transformers
print(set(kbit.transformers.status().values()))
"""


@pytest.mark.parametrize("value, on", [("1", True), (" Yes", True), ("0", False), ("", False)])
def test_the_variable_acts_when_transformers_is_imported(python, tmp_path, value, on):
    (tmp_path / "transformers.py").touch()
    output = python("-c", SCRIPT, PYTHONPATH=tmp_path, KBIT_TRANSFORMERS=value).stdout
    assert output.startswith(str(on))


def test_a_feature_that_does_not_fit_costs_only_itself(python, tmp_path):
    for name in ("early", "late", "never"):
        (tmp_path / f"{name}.py").touch()
    (tmp_path / "_fits.py").write_text("def apply(): print('applied')")
    (tmp_path / "_outdated.py").write_text("def apply(): raise TypeError('f takes (x)')")
    script = f"""
import early, kbit.transformers as extended
extended.__path__.append({str(tmp_path)!r})
extended._features.FEATURES = dict(outdated="early", fits="late", waits="never")
assert all("KBIT_TRANSFORMERS=1" in reason for reason in extended.status().values())
extended.enable()
extended.enable()
import late
assert extended.status() == dict(
    outdated="what it relies on has changed: f takes (x)",
    fits=None,
    waits="never has not been imported",
)
"""
    result = python("-c", script, PYTHONPATH=tmp_path)
    assert result.stdout == "applied\n" and "outdated is not in force" in result.stderr
