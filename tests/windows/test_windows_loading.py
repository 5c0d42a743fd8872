"""Finding plugins, and the reasons why one does not load."""

import shutil

import pytest

FUNCTION = b"dependency_function"


@pytest.fixture
def plugin(build, folder):
    """It needs helper.dll, which needs inner.dll."""
    for name in ("helper.dll", "inner.dll"):
        shutil.copy(build / "tests/windows" / name, folder)
    return shutil.copy(build / "tests/windows/needy.dll", folder / "kbit-needy.dll")


@pytest.fixture
def examine(kbit, windows, folder):
    def report_and_entry(*options, cwd=None, **variables):
        env = {"KBIT_PLUGIN_PATH": windows.path(folder)} | variables
        report = kbit.json("doctor", "--backend", "needy,cpu", *options, env=env, cwd=cwd)
        entry = report["plugins"][0]
        assert report["selected"] == ("needy:0" if entry["state"] == "ready" else "cpu:0")
        return entry

    return report_and_entry


def test_a_plugin_loads_with_the_dlls_beside_it(examine, windows, plugin):
    entry = examine()
    assert (entry["state"], entry["path"]) == ("ready", windows.path(plugin))


def test_the_plugin_path(kbit, windows, folder):
    folders = [folder / name for name in ("first", "a;b", "slashes", "relative")]
    for each in folders:
        each.mkdir()
        (each / f"kbit-{each.name[0]}.dll").touch()
    entries = [
        windows.path(folders[0]) + "\\",
        "",
        f'"{windows.path(folders[1])}"',
        f"Z:{folders[2]}",
        "..\\relative",
        windows.path(folders[0]).upper(),
        "Q:\\absent",
    ]
    env = {"KBIT_PLUGIN_PATH": ";".join(entries) + ";"}
    report = kbit.json("doctor", "--backend", "cpu", env=env, cwd=folders[0])
    found = [entry["path"] for entry in report["plugins"] if len(entry["name"]) == 1]
    assert found == [windows.path(next(each.iterdir())) for each in folders]
    assert report["variables"]["KBIT_PLUGIN_PATH"] == env["KBIT_PLUGIN_PATH"]
    (warning,) = report["warnings"]
    assert warning.startswith("cannot search 'Q:\\absent' for plugins: ")


@pytest.mark.parametrize(
    ("importer", "missing"), [("kbit-needy.dll", "helper.dll"), ("helper.dll", "inner.dll")]
)
def test_a_missing_dll_is_named(examine, windows, folder, plugin, importer, missing):
    """Neither PATH nor the current folder may supply it."""
    elsewhere = folder / "elsewhere"
    elsewhere.mkdir()
    (folder / missing).rename(elsewhere / missing)
    entry = examine(cwd=elsewhere, WINEPATH=windows.path(elsewhere))
    assert entry["state"] == "failed"
    assert f"{windows.path(folder / importer)} needs {missing}, which was not" in entry["reason"]
    assert entry["remedy"].startswith(f"put {missing} beside {windows.path(plugin)}")


@pytest.mark.parametrize(
    ("file", "wanted", "provider"),
    [("kbit-needy.dll", FUNCTION, "helper.dll"), ("helper.dll", b"inner_function", "inner.dll")],
)
def test_a_missing_import_is_named(examine, windows, folder, plugin, file, wanted, provider):
    renamed = wanted.upper()
    (folder / file).write_bytes((folder / file).read_bytes().replace(wanted, renamed))
    entry = examine()
    assert entry["reason"].endswith(
        f"{windows.path(folder / file)}: undefined symbol: {renamed.decode()}, "
        f"expected in {windows.path(folder / provider)}"
    )
    assert entry["missing_symbol"] == renamed.decode()
    assert windows.path(folder / provider) in entry["remedy"]


def test_a_missing_import_is_demangled(examine, plugin):
    plugin.write_bytes(plugin.read_bytes().replace(FUNCTION, b"?dependency@@YAHH@Z"))
    assert examine()["reason"].endswith("which is int __cdecl dependency(int)")


def test_a_damaged_dependency_is_named(examine, windows, folder, plugin):
    (folder / "inner.dll").write_text("version https://git-lfs")
    assert f"{windows.path(folder / 'inner.dll')} is a text file" in examine()["reason"]


def test_files_that_are_no_plugins(kbit, windows, build, folder):
    whole = (build / "tests/windows/inner.dll").read_bytes()
    files = {
        "arm": (whole.replace(b"PE\0\0\x64\x86", b"PE\0\0\x64\xaa"), "architecture: aarch64"),
        "cut": (whole[:2000], "is cut short"),
        "elf": (b"\x7fELF\2\1\1" + bytes(100), "is an ELF file"),
        "empty": (b"", "is empty"),
        "other": (whole, "does not export kbit_plugin_entry"),
        "program": (kbit.path.read_bytes(), "is a program"),
    }
    for name, (data, _) in files.items():
        (folder / f"kbit-{name}.dll").write_bytes(data)
    (folder / "kbit-folder.dll").mkdir()
    files["folder"] = (None, "is not a regular file")
    report = kbit.json("doctor", env={"KBIT_PLUGIN_PATH": windows.path(folder)})
    reasons = {entry["name"]: entry["reason"] for entry in report["plugins"]}
    for name, (_, reason) in files.items():
        assert reason in reasons[name]
    assert report["selected"] == "cpu:0"


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("crash", "crashed (exception 0xC0000005, access violation)"),
        ("hang", "hung (timed out after 4 s)"),
        ("exit", "ended the process (exit status 0)"),
    ],
)
def test_the_doctor_outlives_a_plugin(examine, plugin, fault, words):
    limit = ["--time-limit", "4"] if fault == "hang" else []
    entry = examine(*limit, HELPER_FAULT=fault)
    assert entry["reason"].endswith(f"{words} while it prepared a device")
