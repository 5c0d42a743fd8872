"""examples/plugin, built outside the tree as its guide says."""

import shutil
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"


@pytest.fixture(scope="module")
def built(install, tmp_path_factory):
    source = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("kit") / "plugin")
    build = source / "build"
    install.run("meson", "setup", "--werror", "--warnlevel=3", build, source)
    install.run("ninja", "-C", build)
    return build


def test_it_passes_the_check_by_every_route(install, built):
    variables = {"KBIT_PLUGIN_PATH": built, "KBIT_LOG": "trace"}
    result = install.kbit("check", "--backend", "example", "--quick", env=variables)
    assert result.stdout.endswith(" 0 failed\n")
    for line in [
        "op=dequantize4 device=example:0 kernel=example_decode\n",
        "op=matmul device=example:0 kernel=example_dense\n",
        "op=int8_matmul device=example:0 kernel=example_int8\n",
        "op=matmul4 device=example:0 kernel=dequantize4+matmul route=composed\n",
        "route=staged\n",
    ]:
        assert line in result.stderr


def test_the_check_finds_the_guides_planted_fault(install, tmp_path):
    source = (EXAMPLE / "plugin.c").read_text()
    (tmp_path / "wrong.c").write_text(source.replace("args->first + i", "i"))
    flags = install.pkg_config("--cflags", "kbit")
    install.compile(tmp_path / "kbit-wrong.so", "-shared", "-fPIC", tmp_path / "wrong.c", *flags)
    arguments = ["check", "--backend", "wrong", "--op", "dequantize4"]
    report = install.kbit.json(*arguments, env={"KBIT_PLUGIN_PATH": tmp_path}, status=1)
    assert report["failed"] > 0
    assert all("example_decode" in str(failure) for failure in report["failures"])


def test_once_installed_it_is_found_and_not_preferred(install, built):
    (folder,) = install.pkg_config("--variable=plugindir", "kbit")
    assert Path(folder).resolve() == install.libdir / "kbit"
    install.run("meson", "install", "-C", built)
    try:
        report = install.kbit.json("doctor")
    finally:
        (install.libdir / "kbit/kbit-example.so").unlink()
    assert {plugin["name"]: plugin["state"] for plugin in report["plugins"]}["example"] == "ready"
    assert report["selected"] != "example:0"
