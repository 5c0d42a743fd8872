"""What the zip and the wheel hold, and their use from MSVC's dialect and from Python."""

import json
import re
import subprocess
from pathlib import Path

import pytest

SYSTEM_DLLS = {"advapi32.dll", "kernel32.dll", "msvcrt.dll"}
MSVC = ["clang-22", "--target=x86_64-pc-windows-msvc", "-ffreestanding"]
STRICT = ["-Wall", "-Wextra", "-Wgnu", "-Wvla", "-pedantic-errors", "-Werror"]
# clang takes these in every mode, and MSVC in none, or only with a switch.
NOT_MSVC = r"__attribute__|__builtin_|__asm|__extension__|typeof|__int128|_Float16|_Atomic|_Complex"


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def headers_of(binary):
    return output_of("x86_64-w64-mingw32-objdump", "-p", binary)


def test_the_zip_holds_every_dll_that_it_needs_and_its_licence(unpacked):
    shipped = {path.name for path in unpacked.glob("bin/*.dll")}
    plugins = sorted(unpacked.glob("bin/kbit/*"))
    assert [path.name for path in plugins] == ["kbit-cpu.dll", "kbit-hip.dll"]
    binaries = [unpacked / "bin/kbit.exe", *plugins, *unpacked.glob("bin/*.dll")]
    needed = {name for path in binaries for name in re.findall(r"DLL Name: (.+)", headers_of(path))}
    assert {name for name in needed if name.lower() not in SYSTEM_DLLS} == shipped
    notice = (unpacked / "licenses/README.txt").read_text()
    assert [name for name in shipped if name not in notice] == ["libkbit-1.dll"]
    assert "Version 2.1, February 1999" in (unpacked / "licenses/ltdl.txt").read_text()


def test_only_kbit_symbols_are_exported(unpacked):
    for path in [*unpacked.glob("bin/libkbit*.dll"), *unpacked.glob("bin/kbit/*")]:
        table = headers_of(path).partition("[Ordinal/Name Pointer] Table")[2].partition("\n\n")[0]
        names = re.findall(r"\] (\w+)", table)
        assert names and all(name.startswith("kbit_") for name in names), path.name


@pytest.mark.parametrize(
    "dialect", [["-xc", "-std=c11"], ["-xc++", "-std=c++14"]], ids=["c", "c++"]
)
def test_each_header_suits_msvc(unpacked, dialect):
    headers = sorted(unpacked.glob("include/kbit/*.h"))
    assert len(headers) > 10
    compiler = [*MSVC, *dialect, "-I", unpacked / "include"]
    for header in headers:
        source = f"#include <kbit/{header.name}>\n"
        output_of(*compiler, *STRICT, "-fsyntax-only", "-", input=source)
    source = "".join(f"#include <kbit/{header.name}>\n" for header in headers)
    parts = re.split(
        r'^# \d+ "(.*)".*', output_of(*compiler, "-E", "-dD", "-", input=source), flags=re.MULTILINE
    )
    ours = "".join(
        text
        for file, text in zip(parts[1::2], parts[2::2], strict=True)
        if "/include/kbit/" in file
    )
    assert "kbit_version" in ours and re.findall(NOT_MSVC, ours) == []


def test_a_program_in_the_msvc_abi_links_and_runs(windows, unpacked, tmp_path):
    source, code = Path(__file__).with_name("msvc_program.c"), tmp_path / "program.obj"
    output_of(*MSVC, "-std=c11", *STRICT, "-I", unpacked / "include", "-c", source, "-o", code)
    system = [
        output_of("x86_64-w64-mingw32-gcc-posix", f"-print-file-name=lib{name}.a").strip()
        for name in ("kernel32", "msvcrt")
    ]
    program = unpacked / "bin/msvc-program.exe"
    options = ["/nodefaultlib", "/entry:start", "/subsystem:console", f"/out:{program}"]
    output_of("lld-link-22", *options, code, *unpacked.glob("lib/*.lib"), *system)
    windows.run(program, cwd=tmp_path)


USE_FROM_PYTHON = """
import ctypes, os, sys
import kbit

os.environ["KBIT_BACKEND"] = "needy"
os.environ["KBIT_PLUGIN_PATH"] = sys.argv[1]
try:
    kbit.device()
except kbit.Error as error:
    assert os.path.join(sys.argv[1], "kbit-needy.dll is empty") in str(error), error
else:
    sys.exit("the variables were not seen")

def view(array, kind, count):
    return (kind * count).from_address(array.address)

w, x = (kbit.Array((1, 64), "float32", kbit.device("cpu")) for _ in range(2))
view(w, ctypes.c_float, 64)[:] = [2, -2] * 32
view(x, ctypes.c_float, 64)[:] = [3, 1] * 32
y = kbit.matmul4(x, kbit.quantize4(w, "nf4"))
print(view(y, ctypes.c_float, 1)[0])
"""


@pytest.fixture(scope="module")
def scripts(windows, build, unpacked):
    """The Scripts folder of a virtual environment into which pip has installed the wheel."""
    wheels = list(build.glob("dist/*-win_amd64.whl"))
    if not wheels:
        pytest.skip("there is no wheel: set KBIT_WINDOWS_PYTHON, or install micromamba")
    python, venv = (build / "python").resolve(), unpacked.parent / "venv"
    windows.run(python / "python.exe", "-m", "venv", "--without-pip", venv)
    (pip,) = python.glob("Lib/ensurepip/_bundled/pip-*.whl")
    options = ["--no-index", "--no-compile", "--disable-pip-version-check"]
    windows.run(venv / "Scripts/python.exe", pip / "pip", "install", *options, *wheels)
    return venv / "Scripts"


def test_the_wheel_multiplies_and_reads_variables_set_in_python(windows, scripts, folder):
    (folder / "kbit-needy.dll").touch()
    result = windows.run(scripts / "python.exe", "-c", USE_FROM_PYTHON, folder)
    assert result.stdout == "128.0\n"


def test_the_wheel_has_the_command_and_the_doctor(windows, scripts, folder):
    result = windows.run(scripts / "kbit.exe", "inspect", folder / "a b", status=1)
    assert windows.path(folder / "a b") in result.stderr
    report = json.loads(windows.run(scripts / "python.exe", "-m", "kbit", "--json").stdout)
    states = {plugin["name"]: plugin["state"] for plugin in report["plugins"]}
    assert states == {"cpu": "ready", "hip": "no-device"} and report["ok"]
