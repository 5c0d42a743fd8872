"""Makes the zip and the wheel from what scripts/build-windows has installed in BUILD_DIR.

meson-python cannot build for another system, so the wheel is put together here.
"""

import argparse
import base64
import hashlib
import json
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOOL_PREFIX = "x86_64-w64-mingw32-"
COMPILER = TOOL_PREFIX + "gcc-posix"
SYSTEM_DLLS = {"advapi32.dll", "kernel32.dll", "msvcrt.dll"}
DEBIAN_NOTICES = Path("/usr/share/doc")
WHEEL_TAG = "cp310-abi3-win_amd64"
LIMITED_API = "0x030A0000"

# A file's name in an archive, and where it is now.
Contents = dict[str, Path]


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def files_below(folder: Path, name: str = "") -> Contents:
    found = sorted(p for p in folder.rglob("*") if p.is_file() and "__pycache__" not in p.parts)
    return {name + path.relative_to(folder).as_posix(): path for path in found}


def headers_of(binary: Path) -> str:
    return run(TOOL_PREFIX + "objdump", "-p", binary)


def find_dll(name: str, libraries: Path) -> Path:
    toolchain = Path(run(COMPILER, f"-print-file-name={name}").strip())
    for path in (libraries / "bin" / name, toolchain):
        if path.is_absolute() and path.is_file():
            return path
    sys.exit(f"{name} is needed, and is neither part of Windows nor a library that can be shipped")


def complete_programs(folder: Path, libraries: Path) -> None:
    """Adds every DLL that the programs and plugins need, and strips them all."""
    for import_library in folder.glob("kbit/*.dll.a"):
        import_library.unlink()
    waiting = list(files_below(folder).values())
    while waiting:
        binary = waiting.pop()
        run(TOOL_PREFIX + "strip", binary)
        for name in re.findall(r"DLL Name: (\S+)", headers_of(binary)):
            if name.lower() not in SYSTEM_DLLS and not (folder / name).exists():
                waiting.append(Path(shutil.copy(find_dll(name, libraries), folder / name)))


def add_import_libraries(installed: Path) -> None:
    """In the form that Microsoft's linker expects, beside mingw-w64's own."""
    for name in ("kbit", "kbit-checkpoint"):
        (dll,) = (installed / "bin").glob(f"lib{name}-[0-9]*.dll")
        exports = re.findall(r"^\s+\[ *\d+\] (kbit_\w+)$", headers_of(dll), re.MULTILINE)
        definition = installed / "lib" / f"{name}.def"
        definition.write_text("\n".join([f"LIBRARY {dll.name}", "EXPORTS", *exports, ""]))
        library = definition.with_suffix(".lib")
        run("lld-link-22", "/lib", "/machine:x64", f"/def:{definition}", f"/out:{library}")
        definition.unlink()


def licences(libraries: Path, folder: str) -> Contents:
    notices = {
        "README.txt": ROOT / "cross/windows-licenses.txt",
        "kbit.txt": ROOT / "LICENSE",
        "GPL-3.txt": Path("/usr/share/common-licenses/GPL-3"),
        "gcc.txt": DEBIAN_NOTICES / "gcc-mingw-w64-base/copyright",
        "mingw-w64.txt": DEBIAN_NOTICES / "mingw-w64-common/copyright",
        "zlib.txt": DEBIAN_NOTICES / "libz-mingw-w64/copyright",
    }
    for name in ("jansson.txt", "ltdl.txt", "pcre2-8.txt"):
        notices[name] = libraries / "licenses" / name
    return {folder + name: path for name, path in notices.items()}


def write_archive(path: Path, members: dict[str, bytes]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if name.endswith(".exe") else 0o100644) << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)


def make_zip(build: Path, libraries: Path, version: str) -> None:
    name = f"kbit-{version}-windows-x64"
    contents = licences(libraries, "licenses/") | {"README.md": ROOT / "docs/install.md"}
    for folder in ("bin", "include", "lib"):
        contents |= files_below(build / "installed" / folder, f"{folder}/")
    members = {f"{name}/{member}": path.read_bytes() for member, path in contents.items()}
    write_archive(build / "dist" / f"{name}.zip", members)


def build_extension(build: Path) -> Path:
    extension = build / "_native.pyd"
    flags = ["-shared", "-s", "-std=c11", "-O2", "-Wall", f"-I{ROOT}", f"-I{ROOT}/include"]
    flags += ["-DMS_WIN64", f"-DPy_LIMITED_API={LIMITED_API}", f"-isystem{build}/python/include"]
    linked = [build / "installed/lib/libkbit.dll.a", build / "python/libs/python3.lib"]
    run(COMPILER, *flags, *sorted(ROOT.glob("python/native/*.c")), *linked, "-o", extension)
    return extension


def wheel_metadata(version: str) -> dict[str, str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    facts = {
        "Metadata-Version": "2.4",
        "Name": project["name"],
        "Version": version,
        "Summary": project["description"],
        "License-Expression": project["license"],
        "Requires-Python": project["requires-python"],
    }
    groups = {"console_scripts": project["scripts"]} | project["entry-points"]
    return {
        "METADATA": "".join(f"{key}: {value}\n" for key, value in facts.items()),
        "WHEEL": f"Wheel-Version: 1.0\nGenerator: kbit\nRoot-Is-Purelib: false\nTag: {WHEEL_TAG}\n",
        "entry_points.txt": "\n".join(
            f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in entries.items())
            for group, entries in groups.items()
        ),
    }


def record_line(name: str, data: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=")
    return f"{name},sha256={digest.decode()},{len(data)}\n"


def make_wheel(build: Path, libraries: Path, version: str) -> None:
    """Python looks for an extension's DLLs beside it, so they all go in the package."""
    contents = files_below(ROOT / "python/kbit", "kbit/")
    contents |= {name: ROOT / "python" / name for name in ("_kbit_startup.py", "kbit.pth")}
    contents |= files_below(build / "installed/bin", "kbit/")
    contents["kbit/kbit-command.exe"] = contents.pop("kbit/kbit.exe")
    contents["kbit/_native.pyd"] = build_extension(build)
    contents |= licences(libraries, "kbit/licenses/")
    members = {name: path.read_bytes() for name, path in contents.items()}
    folder = f"kbit-{version}.dist-info"
    members |= {f"{folder}/{name}": text.encode() for name, text in wheel_metadata(version).items()}
    record = "".join(record_line(name, data) for name, data in members.items())
    members[f"{folder}/RECORD"] = f"{record}{folder}/RECORD,,\n".encode()
    write_archive(build / "dist" / f"kbit-{version}-{WHEEL_TAG}.whl", members)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, metavar="BUILD_DIR")
    parser.add_argument("libraries", type=Path, help="what scripts/build-windows-libraries made")
    arguments = parser.parse_args()
    build, libraries = arguments.build, arguments.libraries
    version = json.loads((build / "meson-info/intro-projectinfo.json").read_text())["version"]
    complete_programs(build / "installed/bin", libraries)
    add_import_libraries(build / "installed")
    (build / "dist").mkdir()
    make_zip(build, libraries, version)
    if (build / "python").exists():
        make_wheel(build, libraries, version)


if __name__ == "__main__":
    main()
