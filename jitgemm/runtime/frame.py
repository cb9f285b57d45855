"""The memory that one launch takes its parameter from: the tensor maps, then `Arguments`."""

import ctypes
from typing import Any

from jitgemm.kernels.arguments import TERMS, TERMS_OFFSET
from jitgemm.kernels.family import Kernel
from jitgemm.runtime import driver, tensor_map
from jitgemm.runtime.tensor_map import MAP_BYTES
from jitgemm.spec.matrix import Operands

_ALIGNMENT = 128
_OPERANDS = ("a", "b", "out")


class Frame:
    """`places` are the words that hold a's address, twice over in maps and once in `Arguments`; then b's and out's."""

    __slots__ = ("_pointers", "config", "is_reusable", "launch", "places", "stream", "terms", "terms_memory", "words")

    def __init__(
        self, kernel: Kernel, function: Any, config: Any, arguments: bytes, operands: Operands, *addresses: int
    ) -> None:
        maps_bytes = len(kernel.tensor_maps) * MAP_BYTES
        memory = bytearray(maps_bytes + len(arguments) + 2 * _ALIGNMENT)  # the driver reads the struct's padding too
        base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        padding = -base % _ALIGNMENT
        parameter = memoryview(memory)[padding : padding + maps_bytes + len(arguments)]
        parameter[maps_bytes:] = arguments
        self.words = parameter.cast("Q")
        self.terms_memory, self.terms = parameter[maps_bytes + TERMS_OFFSET :][: TERMS.size], b""

        places = {name: [maps_bytes // 8 + index] * 3 for index, name in enumerate(_OPERANDS)}
        self.is_reusable = True
        for offset, spec in zip(range(0, maps_bytes, MAP_BYTES), kernel.tensor_maps, strict=True):
            address = addresses[_OPERANDS.index(spec.operand)]
            if encoded := tensor_map.encode(spec, getattr(operands, spec.operand), address):
                parameter[offset : offset + MAP_BYTES] = encoded
                if tensor_map.starts_with_its_address(encoded, address):
                    places[spec.operand] = [offset // 8, *places[spec.operand][:-1]]
                else:
                    self.is_reusable = False
        self.places = (*places["a"], *places["b"], *places["out"][:2])

        self._pointers = ctypes.c_void_p(base + padding)
        self.config, self.stream = config, 0
        self.launch = driver.bound_launch(config, function, ctypes.addressof(self._pointers))
