"""Follows every path through SASS, to find writes to registers that an HGMMA may still be reading as its A operand."""

import re
from typing import NamedTuple

_LINE = re.compile(r"^(\S+):$|^\s*/\*[0-9a-f]+\*/\s+(?:(@\S+)\s+)?([\w.]+)\s*(.*?)\s*;", re.MULTILINE)
_A_REGISTERS = 4
_INDIRECT = ("BRX", "BRXU", "JMP", "JMX", "JMXU")
# Their first operand is a source.
_WRITE_NOTHING = ("BAR", "NANOSLEEP", "RET", "WARPSYNC", *_INDIRECT)


class Instruction(NamedTuple):
    text: str
    is_guarded: bool
    name: str
    modifiers: list[str]
    operands: list[str]

    @property
    def written(self):
        # One predicate may come before the result, as in SHFL. Comparisons have two, and no register as a result.
        operands = self.operands[bool(re.fullmatch(r"U?P[\dT]", self.operands[0])) :]
        return set() if self.name in _WRITE_NOTHING or not operands else _registers(operands[0], self._result_width)

    @property
    def a_operand(self):
        return _registers(self.operands[1], _A_REGISTERS) if self.name == "HGMMA" else set()

    @property
    def commits(self):
        return self.name == "HGMMA" and self.operands[-1] == "gsb0" and not self.is_guarded

    @property
    def drains(self):
        is_wait = (self.name, *self.modifiers) == ("WARPGROUP", "DEPBAR", "LE")
        return is_wait and self.operands == ["gsb0", "0x0"] and not self.is_guarded

    @property
    def _result_width(self):
        if self.name == "HGMMA":
            return int(self.modifiers[0].split("x")[1]) // 2
        if self.name == "LDSM":
            return int(self.modifiers[-1]) if self.modifiers[-1].isdigit() else 1
        if "128" in self.modifiers:
            return 4
        if self.name == "F2F":  # the result's type comes first
            return 1 + (self.modifiers[0] == "F64")
        if self.name == "SHF":  # its type is that of the two sources together
            return 1
        is_pair = self.name in ("CS2R", "DADD", "DFMA", "DMUL", "LEPC") and "32" not in self.modifiers
        return 1 + (is_pair or not {"64", "WIDE", "F64", "S64", "U64"}.isdisjoint(self.modifiers))


def _registers(operand, count):
    first = re.fullmatch(r"R(\d+)(\.\w+)*", operand)
    return set(range(int(first[1]), int(first[1]) + count)) if first else set()


def _parse(sass):
    instructions, labels = [], {}
    for line in _LINE.finditer(sass):
        label, guard, opcode, operands = line.groups()
        if label:
            labels[label] = len(instructions)
        else:
            text, (name, *modifiers) = " ".join(line[0].split()), opcode.split(".")
            instructions.append(Instruction(text, bool(guard), name, modifiers, operands.split(", ")))
    return instructions, labels


def _successors(instructions, labels, index):
    each = instructions[index]
    if each.name in _INDIRECT:
        listed = re.search(r'"BRANCH_TARGETS (.+)"', each.text)
        assert listed, f"cannot follow {each.text}"
        targets = [labels[label] for label in listed[1].split(",")]
    elif each.name == "RET":
        targets = [place + 1 for place, other in enumerate(instructions) if other.name == "CALL"]
    else:  # BSSY only names the place where threads meet again
        targets = [labels[label] for label in re.findall(r"`\((.+)\)", each.text) if each.name != "BSSY"]
    is_plain_branch = each.name == "BRA" and len(each.operands) == 1 and not each.modifiers
    leaves = is_plain_branch or each.name in ("EXIT", "RET", *_INDIRECT)
    falls_through = (each.is_guarded or not leaves) and index + 1 < len(instructions)
    return targets + [index + 1] * falls_through


def overwrites(sass):
    """Pairs of an HGMMA and an instruction that may write its A operand before a wait for all wgmmas has covered it."""
    instructions, labels = _parse(sass)
    successors = [_successors(instructions, labels, index) for index in range(len(instructions))]
    written, found = [each.written for each in instructions], set()
    for start, reader in enumerate(instructions):
        registers, seen = reader.a_operand, set()
        # A wait covers only the wgmmas that have been committed.
        paths = [(index, reader.commits) for index in successors[start] if registers]
        while paths:
            index, is_committed = state = paths.pop()
            each = instructions[index]
            if state in seen or (is_committed and each.drains):
                continue
            seen.add(state)
            if registers & written[index]:
                found.add((reader.text, each.text))
            paths += [(following, is_committed or each.commits) for following in successors[index]]
    return sorted(found)


def batches(sass):
    """How many HGMMAs with A in registers each commit holds. The compiler serialises by committing each by itself."""
    sizes = [0]
    for each in _parse(sass)[0]:
        sizes[-1] += bool(each.a_operand)
        if each.commits:
            sizes.append(0)
    return [size for size in sizes if size]
