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
    """Addresses are stored straight into `words`.

    `places` are one word for each of a and b, and two for out. `more_places` are (word, operand) for any others.
    """

    __slots__ = (
        *("_pointers", "config", "context", "is_reusable", "launch", "read_context", "stream", "thread_context"),
        *("more_places", "places", "terms", "terms_memory", "words"),
    )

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

        maps: list[list[int]] = [[], [], []]
        self.is_reusable = True
        for offset, spec in zip(range(0, maps_bytes, MAP_BYTES), kernel.tensor_maps, strict=True):
            operand = _OPERANDS.index(spec.operand)
            if encoded := tensor_map.of_operand(spec, operands, addresses[operand]):
                parameter[offset : offset + MAP_BYTES] = encoded
                if tensor_map.starts_with_its_address(encoded, addresses[operand]):
                    maps[operand].append(offset // 8)
                else:
                    self.is_reusable = False
        # An input that has a map is read through it alone. Edges of the output may be stored through its pointer.
        pointers = range(maps_bytes // 8, maps_bytes // 8 + len(_OPERANDS))
        self.places = (*((words or [pointer])[0] for words, pointer in zip(maps, pointers, strict=True)), pointers[-1])
        self.more_places = tuple((word, operand) for operand, words in enumerate(maps) for word in words[1:])

        self._pointers = ctypes.c_void_p(base + padding)
        self.config = config
        # The stream and the thread's context that the config was last set up for.
        self.stream: int | None = None
        self.context: int | None = None
        self.thread_context = ctypes.c_void_p()
        self.read_context = driver.bound_context_reader(self.thread_context)
        self.launch = driver.bound_launch(config, function, ctypes.addressof(self._pointers))
