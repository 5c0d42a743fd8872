"""Describes kbit's binary interface in libabigail's XML. As a program, it renews the baseline.

A release build has no debug information, and the flags are in no function's type. So abidw reads a
small library that is made here: a pointer to each function, and an enum of all the constants.
"""

import argparse
import gzip
import re
import subprocess
import tempfile
from pathlib import Path
from xml.etree import ElementTree

BASELINE = Path(__file__).with_name("baseline.abi.gz")
INCLUDES = "#include <kbit/checkpoint.h>\n#include <kbit/plugin.h>\n"
ABIDW = [
    "abidw",
    "--no-architecture",
    "--no-comp-dir-path",
    "--no-corpus-path",
    "--no-elf-needed",
    "--no-show-locs",
    "--no-parameter-names",
    "--short-locs",
    *("--type-id-style", "hash"),
]


def output(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def exported_functions(libraries):
    return set(re.findall(r" T (\w+)", output("nm", "--dynamic", "--defined-only", *libraries)))


def describe(include_dir, libraries):
    """The XML for those headers, with the functions of theirs that the libraries export."""
    compiler = ["cc", f"-I{include_dir.resolve()}", "-x", "c"]
    headers = output(*compiler, "-E", "-P", "-", input=INCLUDES)
    functions = set(re.findall(r"\b(kbit_\w+)\(", headers))
    if libraries:
        functions &= exported_functions(libraries) | {"kbit_plugin_entry"}
    constants = sorted(set(re.findall(r"\bKBIT_\w+", headers)))
    lines = [f"__typeof__({name}) *abi_{name};" for name in sorted(functions)]
    lines += [
        "enum constants {",
        *(f"abi_{name} = {name}," for name in constants),
        "} abi_constants;",
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "interface.c").write_text(INCLUDES + "\n".join(lines))
        output(*compiler, "-g", "-shared", "-fPIC", "-o", "interface.so", "interface.c", cwd=folder)
        return output(*ABIDW, "interface.so", cwd=folder)


def facts(xml):
    """What compiled code relies on: each function's type, field's place and constant's value."""
    root = ElementTree.fromstring(xml)
    types = {node.get("id"): node for node in root.iter() if node.get("id")}

    def spell(user):
        node = types[user.get("type-id")]
        if node.tag == "function-type":
            return f"({', '.join(spell(part) if part.get('type-id') else '...' for part in node)})"
        if node.tag == "pointer-type-def":
            return spell(node) + " *"
        return spell(node) if node.get("type-id") else node.get("name")

    found = {node.get("name"): spell(node) for node in root.iterfind("abi-instr/var-decl")}
    found |= {node.get("name"): node.get("value") for node in root.iter("enumerator")}
    for struct in root.iter("class-decl"):
        for member in struct.iter("data-member"):
            place = f"{spell(member[0])} at bit {member.get('layout-offset-in-bits')}"
            found[f"{struct.get('name')}.{member[0].get('name')}"] = place
    return {name.removeprefix("abi_"): fact for name, fact in found.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=f"Writes {BASELINE.name} anew.")
    parser.add_argument("build", type=Path, metavar="BUILD_DIR")
    build = parser.parse_args().build
    built = [build / "core/libkbit.so", build / "checkpoint/libkbit-checkpoint.so"]
    current = describe(Path(__file__).parents[2] / "include", built)
    BASELINE.write_bytes(gzip.compress(current.encode(), mtime=0))
