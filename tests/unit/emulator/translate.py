"""Rewrites a kernel's inline PTX as calls to the emulator, and leaves the C++ round it alone."""

import re

_STRING = r'"[^"]*"'
_ASM = re.compile(rf"\basm(?: volatile)?\(\s*((?:{_STRING}\s*)+)((?:{_STRING}|[^;\"])*)\);")
_OPERAND = re.compile(r'"(=?)[a-z]"\((.*?)\)\s*(?=,\s*"|:\s|:$|$)', re.DOTALL)
_SHARED = re.compile(r"extern __shared__ __align__\(\d+\) unsigned char shared_memory\[\];")


def host_source(source, name):
    source = _SHARED.sub("unsigned char* const shared_memory = dynamic_shared_memory();", _ASM.sub(_calls, source))
    kind = "Parameters" if "struct Parameters" in source else "Arguments"
    entry = f"void run_thread(const void* parameters) {{ {name}(*static_cast<const {kind}*>(parameters)); }}"
    return f'#include "cuda.h"\n{source}\n{entry}\n'


def _calls(match):
    text = "".join(re.findall(r'"([^"]*)"', match[1])).strip()
    # Results and the predicate are passed by address.
    operands = [f"bits({'&' * bool(out)}({value}))" for out, value in _OPERAND.findall(match[2].strip())]

    def value_of(word):
        if word.startswith("%%"):
            return f'special_register("{word[2:]}")'
        return operands[int(word[1:])] if word.startswith("%") else "bits(&p)" if word == "p" else f"bits({word})"

    lines = []
    for statement in filter(None, map(str.strip, text.removeprefix("{").removesuffix("}").split(";"))):
        label, statement = re.fullmatch(r"(\w+: )?(.*)", statement).groups("")
        opcode, *words = re.findall(r"[^\s,\[\]{}|]+", statement)
        if opcode == ".reg":
            lines.append("unsigned p = 0;")
        elif opcode == "@!p":
            lines.append(f"if (!p) goto {words[1]};")
        else:
            values = ", ".join(value_of(word) for word in words if word != "_")
            lines.append(f'{label}{{ static const auto it = look_up("{opcode}"); execute(it, {{{values}}}); }}')
    return f"[&] {{ {' '.join(lines)} }}();"
