#!/usr/bin/env python3
"""Chooses, assembles and embeds the hip plugin's code objects. meson.build calls it."""

import argparse
import os
import re
import subprocess
import sys
import zlib
from pathlib import Path

TRIPLE = "--target=amdgcn-amd-amdhsa"

# Each chip, and the chip whose machine code it runs. Compiling once for each set saves a third of
# the build, and the assembler still checks every instruction against the chip itself.
CHIPS = {
    **{chip: chip for chip in ("gfx900", "gfx906", "gfx908", "gfx90a", "gfx942", "gfx950")},
    "gfx1010": "gfx1010",
    **{f"gfx103{i}": "gfx1030" for i in range(7)},
    **{f"gfx110{i}": f"gfx110{i}" for i in range(4)},
    **{f"gfx115{i}": "gfx1151" if i == 1 else "gfx1150" for i in range(4)},
    **{f"gfx117{i}": "gfx1170" for i in range(3)},
    "gfx1200": "gfx1200",
    "gfx1201": "gfx1200",
    "gfx1250": "gfx1250",
}

# The beginnings of the names of the chips that each generic target runs on.
FAMILIES = {
    "gfx9-generic": ("gfx900", "gfx902", "gfx904", "gfx906", "gfx909", "gfx90c"),
    "gfx9-4-generic": ("gfx94", "gfx95"),
    "gfx10-1-generic": ("gfx101",),
    "gfx10-3-generic": ("gfx103",),
    "gfx11-generic": ("gfx110", "gfx115"),
    "gfx11-7-generic": ("gfx117",),
    "gfx12-generic": ("gfx120",),
    "gfx12-5-generic": ("gfx125",),
}
TARGETS = [*CHIPS, *FAMILIES]
# CDNA 3 and 4, and RDNA 4. Earlier matrix units multiply int8 no faster than f16.
FAST_INT8 = ("gfx94", "gfx95", "gfx9-4", "gfx120", "gfx12-generic")


def object_version(target: str) -> int:
    """ROCm 5 reads nothing later than version 4, and generic targets came with version 6."""
    return 6 if target in FAMILIES else 4


def native_targets() -> list[str]:
    nodes = Path(os.environ.get("KBIT_SYSROOT") or "/", "sys/class/kfd/kfd/topology/nodes")
    chips = []
    for path in sorted(nodes.glob("*/properties")):
        try:
            found = re.search(r"^gfx_target_version ([1-9]\d*)", path.read_text(), re.MULTILINE)
        except OSError:
            continue  # A container may see only some of the GPUs.
        if found:
            version = int(found[1])
            chips.append(f"gfx{version // 10000}{version // 100 % 100}{version % 100:x}")
    if not chips:
        sys.exit("-Damd_targets=native found no AMD GPU; use all, or names such as gfx1151")
    return chips


def target_for(name: str) -> str:
    if name in TARGETS:
        return name
    for family, beginnings in FAMILIES.items():
        if name.startswith(beginnings) and re.fullmatch("gfx[0-9a-f]{3,4}", name):
            return family
    sys.exit(f"-Damd_targets has '{name}'; choose from all, native, {', '.join(TARGETS)}")


def choose(clang: str, words: list[str]) -> None:
    """Prints a line for each target: its name, what to compile for, and the object version."""
    names = [name.split(":")[0] for name in re.findall(r"[^\s,;]+", " ".join(words).lower())]
    named = {target_for(name) for name in names if name not in ("all", "native")}
    if "native" in names:
        named |= {target_for(chip) for chip in native_targets()}
    listing = subprocess.run(
        [clang, TRIPLE, "-nogpulib", "--print-supported-cpus"],
        capture_output=True,
        text=True,
        check=False,
    )
    known = set((listing.stdout + listing.stderr).split())
    if unknown := sorted(named - known):
        sys.exit(f"{clang} does not know {', '.join(unknown)}; install clang 23 or later, and lld")
    wanted = [target for target in TARGETS if target in named or "all" in names]
    if not known.intersection(wanted):
        sys.exit(f"-Damd_targets names nothing that {clang} can build")
    if dropped := [target for target in wanted if target not in known]:
        print(f"{clang} does not know {', '.join(dropped)}: left out", file=sys.stderr)
    for target in wanted:
        if target in known:
            print(target, CHIPS.get(target, target), object_version(target))


def scratch_users(assembly: str) -> dict[str, int]:
    """By kernel, the bytes of scratch memory that each lane needs, where it needs any."""
    sizes = re.findall(
        r"\.amdhsa_kernel kbit_(\w+).*?\.amdhsa_private_segment_fixed_size (\d+)",
        assembly,
        re.DOTALL,
    )
    return {kernel: int(size) for kernel, size in sizes if int(size)}


def check_scratch(clang: str, target: str, assembly: str, is_fatal: bool) -> None:
    if users := scratch_users(assembly):
        costs = ", ".join(f"{kernel} {size}" for kernel, size in users.items())
        print(
            f"{'error' if is_fatal else 'warning'}: {clang} gives kernels for {target} scratch "
            f"memory, in bytes for each lane: {costs}. Their results stay right, but those bytes "
            "go through device memory instead of registers. Build with clang 22 to avoid that.",
            file=sys.stderr,
        )
        if is_fatal:
            sys.exit(1)


def assemble(clang: str, target: str, assembly: str, output: Path) -> None:
    # From version 23 on, clang fills the field before the chip with "unknown".
    text = re.sub(r"(amdgcn-amd-amdhsa-\w*-)[\w-]+", rf"\g<1>{target}", assembly)
    command = [clang, TRIPLE, f"-mcpu={target}", "-x", "assembler", "-"]
    command += [f"-mcode-object-version={object_version(target)}", "-o", str(output)]
    sys.exit(subprocess.run(command, input=text, text=True, check=False).returncode)


def table_entry(path: Path) -> str:
    target = path.stem
    image = path.read_bytes()
    packed = zlib.compress(image)
    escaped = "".join(f"\\{byte:o}" for byte in packed)
    fields = {
        "target": f'"{target}"',
        "family": '"' + " ".join(FAMILIES.get(target, ())) + '"',
        "wave_size": 64 if target.startswith("gfx9") else 32,
        "has_matrix_kernels": int(b"kbit_matrix_" in image),
        "has_fast_int8": int(target.startswith(FAST_INT8)),
        "bytes": len(image),
        "packed_bytes": len(packed),
        "packed": f'"{escaped}"',
    }
    return "    {" + ", ".join(f".{name} = {value}" for name, value in fields.items()) + "},\n"


def embed(output: Path, objects: list[Path]) -> None:
    names = "".join(f'"{path.stem}", ' for path in objects)
    output.write_text(
        '#include "backends/hip/code_object.h"\n\n'
        f"const char *const hip_targets[] = {{{names}NULL}};\n\n"
        "const hip_code_object hip_code_objects[] = {\n"
        f"{''.join(map(table_entry, objects))}    {{0}},\n}};\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--werror", action="store_true", help="refuse kernels with scratch memory")
    parser.add_argument("step", choices=("choose", "assemble", "embed"))
    parser.add_argument("first", help="the clang to use, or for embed the C file to write")
    parser.add_argument("rest", nargs="*")
    options = parser.parse_args()
    if options.step == "choose":
        choose(options.first, options.rest)
    elif options.step == "assemble":
        target, source, output = options.rest
        assembly = Path(source).read_text()
        check_scratch(options.first, target, assembly, options.werror)
        assemble(options.first, target, assembly, Path(output))
    else:
        embed(Path(options.first), [Path(name) for name in options.rest])


if __name__ == "__main__":
    main()
