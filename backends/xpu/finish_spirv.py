#!/usr/bin/env python3
"""Adds loop controls to a SPIR-V module, and also writes its words for C to include.

Usage: finish_spirv.py INPUT OUTPUT_SPV OUTPUT_INC

clang drops `#pragma unroll` from SPIR-V kernels, and without it Intel's compiler keeps arrays in
memory and spills registers. So dialect_spirv.h calls loop_control(mask, count) before such a loop,
and this turns each call into an OpLoopControlINTEL in the header of the next loop.
"""

import struct
import sys
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from itertools import pairwise
from pathlib import Path

HEADER_WORDS = 5
OP_NAME, OP_EXTENSION, OP_CAPABILITY, OP_CONSTANT, OP_CONSTANT_NULL = 5, 10, 17, 43, 46
OP_FUNCTION, OP_FUNCTION_CALL = 54, 57
OP_LABEL, OP_BRANCH, OP_BRANCH_CONDITIONAL, OP_SWITCH = 248, 249, 250, 251
OP_LOOP_CONTROL, CAPABILITY_LOOP_CONTROLS = 5887, 5886
EXTENSION = "SPV_INTEL_unstructured_loop_controls"
MARKER = "loop_control"

Instruction = tuple[int, list[int]]


@dataclass
class Block:
    position: int
    end: int = 0  # the index of its branch
    successors: list[int] = field(default_factory=list)
    control: list[int] = field(default_factory=list)  # asked for the next loop


def string_words(text: str) -> list[int]:
    count = len(text) // 4 + 1
    return list(struct.unpack(f"<{count}I", text.encode().ljust(4 * count, b"\0")))


def parse(words: list[int]) -> list[Instruction]:
    instructions = []
    at = HEADER_WORDS
    while at < len(words):
        length = words[at] >> 16
        instructions.append((words[at] & 0xFFFF, words[at + 1 : at + length]))
        at += length
    return instructions


def find_blocks(instructions: list[Instruction]) -> dict[int, Block]:
    name = string_words(MARKER)
    markers = {args[0] for op, args in instructions if op == OP_NAME and args[1:] == name}
    constants = {args[1]: args[2] for op, args in instructions if op == OP_CONSTANT}
    constants |= {args[1]: 0 for op, args in instructions if op == OP_CONSTANT_NULL}
    blocks: dict[int, Block] = {}
    block = Block(0)
    for index, (op, args) in enumerate(instructions):
        if op == OP_LABEL:
            block = blocks[args[0]] = Block(index)
        elif op == OP_FUNCTION_CALL and args[2] in markers:
            mask, count = constants[args[3]], constants[args[4]]
            block.control = [mask, count] if count else [mask]
        elif op in (OP_BRANCH, OP_BRANCH_CONDITIONAL, OP_SWITCH):
            block.end = index
            block.successors = {OP_BRANCH: args, OP_SWITCH: args[1::2]}.get(op, args[1:3])
    return blocks


def loop_controls(blocks: dict[int, Block]) -> dict[int, list[int]]:
    """The operands of each control, by the index of the instruction that it goes before."""
    headers = {
        label
        for block in blocks.values()
        for label in block.successors
        if blocks[label].position <= block.position
    }
    controls = {}
    for block in blocks.values():
        if block.control:
            reached = list(block.successors)
            while reached[0] not in headers:
                reached = reached[1:] + blocks[reached[0]].successors
            controls[blocks[reached[0]].end] = block.control
    return controls


def callees_first(instructions: list[Instruction]) -> list[Instruction]:
    """Intel's compilers of 2022 forget a function's loop controls when it calls a later one."""
    starts = [index for index, (op, _) in enumerate(instructions) if op == OP_FUNCTION]
    bodies = [instructions[start:end] for start, end in pairwise([*starts, len(instructions)])]
    functions = {body[0][1][1]: body for body in bodies}
    callees = {
        name: [args[2] for op, args in body if op == OP_FUNCTION_CALL]
        for name, body in functions.items()
    }
    ordered = [functions[name] for name in TopologicalSorter(callees).static_order()]
    ordered.sort(key=lambda body: any(op == OP_LABEL for op, _ in body))  # declarations lead
    return instructions[: starts[0]] + [instruction for body in ordered for instruction in body]


def finish(words: list[int]) -> list[int]:
    instructions = parse(words)
    controls = loop_controls(find_blocks(instructions))
    if not controls:
        sys.exit(f"{sys.argv[1]}: found no call of {MARKER}; this clang has inlined them")
    for index in sorted(controls, reverse=True):
        instructions.insert(index, (OP_LOOP_CONTROL, controls[index]))
    capabilities = sum(op == OP_CAPABILITY for op, _ in instructions)
    instructions[capabilities:capabilities] = [
        (OP_CAPABILITY, [CAPABILITY_LOOP_CONTROLS]),
        (OP_EXTENSION, string_words(EXTENSION)),
    ]
    finished = words[:HEADER_WORDS]
    for op, args in callees_first(instructions):
        finished += [(len(args) + 1) << 16 | op, *args]
    return finished


def main() -> None:
    source, module, include = map(Path, sys.argv[1:])
    words = finish([word for (word,) in struct.iter_unpack("<I", source.read_bytes())])
    module.write_bytes(struct.pack(f"<{len(words)}I", *words))
    include.write_text("".join(f"{word:#x},\n" for word in words), encoding="ascii")


if __name__ == "__main__":
    main()
