"""A kernel's parameters, which the compiler reports, and the bytes of the arguments that fit them."""

import numbers
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.spec import checks
from jitgemm.spec.formats import DTYPES
from jitgemm.text import shown

# It goes first, where the source's macros cannot change it.
PROBE = Path(__file__).with_suffix(".cuh").read_bytes().decode() + "#line 1\n"

_ACCESSES = ("value", "read", "write")
_KINDS = ("struct", "bool", "int", "uint", "float")
_TYPESTRS = {"|b1": "bool", "<i2": "int16", "<i8": "int64"}  # of the types that GEMMs lack
_INTEGER_CODES = {1: "b", 2: "h", 4: "i", 8: "q"}


class Parameter(NamedTuple):
    """For a pointer, all but `access` describe what it points to."""

    access: str
    kind: str
    size: int
    alignment: int

    @property
    def element(self) -> str:
        """As NumPy would name it."""
        return {"struct": f"a struct of {self.size} bytes", "bool": "bool"}.get(
            self.kind, f"{self.kind}{8 * self.size}"
        )

    def pack(self, name: str, value: Any) -> bytes:
        """For a value, or for a pointer's address."""
        if self.access != "value":
            if (address := checks.integer(name, value, 0, 2**64 - 1)) % self.alignment:
                raise ArgumentError(f"{name} must be aligned to {self.alignment} bytes, but is at {address:#x}")
            return struct.pack("Q", address)
        if self.kind == "bool":
            return struct.pack("?", checks.flag(name, value))
        if self.kind in ("int", "uint"):
            count, code = 2 ** (8 * self.size), _INTEGER_CODES[self.size]
            least, code = (-count // 2, code) if self.kind == "int" else (0, code.upper())
            return struct.pack(code, checks.integer(name, value, least, least + count - 1))
        if self.kind == "float" and isinstance(value, numbers.Real):
            try:
                return struct.pack("<f" if self.size == 4 else "<d", float(value))
            except OverflowError:
                raise ArgumentError(f"{name} must fit in {self.element}, not {shown(value)}") from None
        if self.kind == "struct" and isinstance(value, bytes) and len(value) == self.size:
            return value
        wanted = "a real number on the host" if self.kind == "float" else "its bytes, or a TensorMap if it is one"
        raise ArgumentTypeError(f"{name} is {self.element}, so pass {wanted}, not {shown(value)}")

    def check_dtype(self, name: str, dtype: Any) -> None:
        """Unsigned integers, structs and void stand for bits, as they must for the types that C lacks."""
        if self.kind in ("struct", "uint"):
            return
        given = str(dtype).removeprefix("torch.")
        given = DTYPES[given].long_name if given in DTYPES else _TYPESTRS.get(given, given)
        if given != self.element:
            raise ArgumentTypeError(f"{name} points to {self.element}, but the array is {given}; convert it")


def expressions(entry: str) -> tuple[str, str]:
    """Those whose symbols are the kernel's own, and the one that `parameters_in` reads."""
    return f"&{entry}", f"jitgemm_signature::jitgemm_parameters(&{entry})"


def parameters_in(symbol: str) -> list[Parameter]:
    facts = [int(number) for number in re.findall(r"Ll(\d+)E", symbol)]
    count = len(facts) // len(Parameter._fields)
    columns = (facts[index::count] for index in range(count))
    return [Parameter(_ACCESSES[access], _KINDS[kind], size, alignment) for access, kind, size, alignment in columns]
