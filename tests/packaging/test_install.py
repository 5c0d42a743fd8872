"""What an install holds, and that it works where it was moved to."""

import re
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
LIBRARIES = ["kbit", "kbit-checkpoint"]


def exports(install, file):
    listing = install.run("nm", "--dynamic", "--defined-only", file)
    # Type A is a version's own name.
    return {line.split()[-1] for line in listing.splitlines() if " A " not in line}


def dynamic_entries(install, file, kind):
    return re.findall(rf"^ *{kind} +(.*)", install.run("objdump", "-p", file), re.MULTILINE)


def test_the_command_finds_its_own_plugins(install, test_data, tmp_path):
    plugins = install.kbit.json("doctor")["plugins"]
    assert {Path(plugin["path"]).parent for plugin in plugins} == {install.libdir / "kbit"}
    assert "failed" not in {plugin["state"] for plugin in plugins}
    report = install.kbit.json("quantize", test_data / "checkpoints/bf16", tmp_path / "nf4")
    assert report["module_count"] > 0


def test_a_link_to_the_command_works(install, tmp_path):
    (tmp_path / "kbit").symlink_to(install.kbit.path)
    assert "cpu: ready" in install.run(tmp_path / "kbit", "doctor")


def test_search_paths_are_relative(install):
    for file in [install.kbit.path, *install.libdir.rglob("*.so")]:
        for path in dynamic_entries(install, file, "(?:RUNPATH|RPATH)"):
            assert all(entry.startswith("$ORIGIN") for entry in path.split(":")), file


def test_a_program_builds_with_pkg_config(install, test_data, tmp_path):
    flags = install.pkg_config("--cflags", "kbit-checkpoint")
    assert [Path(flag.removeprefix("-I")).resolve() for flag in flags] == [
        install.prefix / "include"
    ]
    program = install.program(tmp_path / "multiply", EXAMPLES / "multiply.c", *flags)
    assert install.run(program, test_data / "checkpoints/nf4-nested")


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_library_is_versioned(install, name):
    link = install.libdir / f"lib{name}.so"
    assert dynamic_entries(install, link, "SONAME") == [f"lib{name}.so.1"]
    assert re.fullmatch(rf"lib{name}\.so\.1\.\d+\.\d+", link.resolve().name)
    assert install.pkg_config("--modversion", name) == install.kbit("--version").stdout.split()[1:]


def test_the_libraries_export_what_the_headers_declare(install):
    header = install.prefix / "include/kbit/checkpoint.h"
    source = install.run("cc", "-E", "-P", *install.pkg_config("--cflags", "kbit"), header)
    declared = set(re.findall(r'visibility\("default"\)\)\)[^;(]*\b(kbit_\w+)\(', source))
    found = [exports(install, install.libdir / f"lib{name}.so") for name in LIBRARIES]
    symbols = [symbol.partition("@@") for symbol in set.union(*found)]
    assert {name for name, _, _ in symbols} == declared
    assert [name for name, _, version in symbols if not version.startswith("KBIT_1.")] == []


def test_a_plugin_exports_its_entry_and_links_no_gpu_runtime(install):
    plugins = list((install.libdir / "kbit").iterdir())
    assert plugins
    for plugin in plugins:
        assert exports(install, plugin) == {"kbit_plugin_entry"}, plugin
        needed = " ".join(dynamic_entries(install, plugin, "NEEDED"))
        assert not re.search(r"lib(kbit|cuda|amdhip|hsa|ze_|stdc)", needed), plugin
