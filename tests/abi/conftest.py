"""The fixtures of tests/packaging."""

import runpy
from pathlib import Path

_shared = runpy.run_path(str(Path(__file__).parents[1] / "packaging" / "conftest.py"))
build_dir, test_data = _shared["build_dir"], _shared["test_data"]
install, need = _shared["install"], _shared["need"]
