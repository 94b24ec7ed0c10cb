"""Reads a compiled kernel's machine code, to find what only a GPU would otherwise show."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

# These name a register first, but only read it.
_READERS = ("ST", "LDGSTS", "RED", "BAR", "BRA", "BRX", "WARPSYNC", "R2UR", "R2P", "FCHK")
_LEFT_OPERAND_REGISTERS = 4  # of a wgmma, in each thread
_DEEPEST_WAIT = 8  # a wait can leave at most this many groups running


class Instruction(NamedTuple):
    opcode: str
    operands: list[str]
    is_conditional: bool
    target: int | None  # where a branch goes

    @property
    def is_product(self):
        return self.opcode.startswith("HGMMA")

    @property
    def ends_group(self):
        return self.is_product and "gsb0" in self.operands


def run_tool(tool, cubin, *options):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [tool.path, *options, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def resources(cubin):
    """Each thread's registers, and the bytes of its stack."""
    usage = run_tool(triton.knobs.nvidia.cuobjdump, cubin, "-res-usage")
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))


def disassemble(cubin):
    return parse(run_tool(triton.knobs.nvidia.nvdisasm, cubin, "--print-code"))


def parse(listing):
    lines, labels = [], {}
    for label, text in re.findall(r"^\s*(\S+):$|/\*[0-9a-f]+\*/\s+(.*?)\s*;", listing, re.M):
        if label:
            labels[label] = len(lines)
        else:
            lines.append(text)
    code = []
    for text in lines:
        guard, opcode, rest = re.fullmatch(r"(@\S+\s+)?(\S+)\s*(.*)", text).groups()
        operands = [operand.strip() for operand in rest.split(",")]
        is_branch = opcode.startswith("BRA")
        target = labels[re.search(r"`\((\S+)\)", rest)[1]] if is_branch else None
        is_conditional = bool(guard) or (is_branch and len(operands) > 1)
        code.append(Instruction(opcode, operands, is_conditional, target))
    return code


def register_races(code):
    """The instructions that can overwrite a running wgmma's left operand, on any path.

    A wgmma reads its registers at some time before the wait that covers its group. So the state
    along a path is the registers of each unfinished group, with the open group last.
    """
    races, seen, pending = set(), set(), [(0, (frozenset(),))]
    while pending:
        state = place, groups = pending.pop()
        if state in seen or place == len(code):
            continue
        seen.add(state)
        instruction = code[place]
        if instruction.is_product:
            left = _registers(instruction.operands[1], _LEFT_OPERAND_REGISTERS)
            groups = (*groups[:-1], groups[-1] | left)
            if instruction.ends_group:
                groups = (*groups, frozenset())
                if len(groups) > _DEEPEST_WAIT + 2:
                    groups = (groups[0] | groups[1], *groups[2:])
        elif instruction.opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(instruction.operands[-1], 16) :]
        elif any(group & _written(instruction) for group in groups if group):
            races.add(place)
        if instruction.target is not None:
            pending.append((instruction.target, groups))
        leaves = instruction.target is not None or instruction.opcode == "EXIT"
        if instruction.is_conditional or not leaves:
            pending.append((place + 1, groups))
    return [code[place] for place in sorted(races)]


def is_serialised(code):
    """Whether ptxas gave up on overlapping the products, and waits for each one on its own."""
    products = [instruction for instruction in code if instruction.is_product]
    return len(products) > 1 and all(instruction.ends_group for instruction in products)


def product_loop_lengths(code):
    """The fewest and the most instructions in one turn of the shortest loop around a product."""
    loops = [
        range(instruction.target, place + 1)
        for place, instruction in enumerate(code)
        if instruction.target is not None and instruction.target <= place
    ]
    loops = [loop for loop in loops if any(code[place].is_product for place in loop)]
    if not loops:
        return None
    loop = min(loops, key=len)
    remaining = {loop.stop: {0}}  # the lengths of the paths from each place to the loop's end
    for place in reversed(loop):
        instruction = code[place]
        jumps = instruction.target in range(place + 1, loop.stop)
        onward = {instruction.target} if jumps else set()
        if instruction.is_conditional or not jumps:
            onward.add(place + 1)
        remaining[place] = {length + 1 for each in onward for length in remaining[each]}
    return min(remaining[loop.start]), max(remaining[loop.start])


def _written(instruction):
    opcode = instruction.opcode
    if opcode.startswith(_READERS) or "SETP" in opcode:
        return frozenset()
    # Some instructions name a predicate that they write before their register.
    first = next((each for each in instruction.operands if not re.match(r"U?P\w$", each)), "")
    parts = opcode.split(".")
    count = 1
    if "128" in parts or (parts[0] == "LDSM" and "4" in parts):
        count = 4
    elif {"64", "WIDE", "CS2R", "F64", "DADD", "DMUL", "DFMA"} & {*parts} or parts[-1] == "2":
        count = 2
    return _registers(first, count)


def _registers(operand, count):
    found = re.match(r"R(\d+)", operand)
    return frozenset(range(int(found[1]), int(found[1]) + count)) if found else frozenset()
