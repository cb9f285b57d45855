"""The arguments of one launch of a `Program`: checked, packed, and kept alive."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any

from jitgemm.arrays.library import Loan, library_of, settle
from jitgemm.arrays.view import FOREIGN, READ_ONLY, view_of
from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.gpu import driver, streams
from jitgemm.jit.signature import Parameter
from jitgemm.jit.tensor_map import MAP_BYTES, TensorMap

_HOST_VALUES = (int, float, bytes, type(None), numbers.Number)


class Arguments:
    def __init__(self, entry: str, values: Sequence[Any], stream: int | None) -> None:
        self._entry, self._values, self._is_streamless = entry, values, stream is None
        self._names = _names(entry, len(values))
        self._arrays = {
            index: value.array if type(value) is TensorMap else value
            for index, value in enumerate(values)
            if not isinstance(value, _HOST_VALUES) and type(value).__name__ not in ("bool", "bool_")
        }
        library = library_of(next(iter(self._arrays.values()), None))
        if library.on_host:
            raise ArgumentError(f"{entry} takes arrays on the GPU, and NumPy's are on the CPU; move them to the GPU")
        self._loans: list[Loan] = []
        self._described = {
            index: library.describe(array, self._names[index], stream, self._loans)
            for index, array in self._arrays.items()
        }
        devices = {signature[3] for _, signature in self._described.values()}
        if len(devices) > 1:
            raise ArgumentError(f"the arguments of {entry} are on GPUs {sorted(devices)}; move them to one")
        self.device = devices.pop() if devices else driver.current_device()
        self.stream = library.stream_for(self.device, stream)

    def pack(self, parameters: Sequence[Parameter]) -> list[bytes]:
        if len(parameters) != len(self._values):
            kinds = ", ".join(each.element + "*" * (each.access != "value") for each in parameters)
            raise ArgumentTypeError(
                f"{self._entry} takes {len(parameters)} arguments ({kinds}), not {len(self._values)}"
            )
        return [self._packed(index, parameter) for index, parameter in enumerate(parameters)]

    def launched(self, parameters: Sequence[Parameter]) -> None:
        if self._loans:
            settle(self._loans, self.device, self.stream)
        written = [index for index in self._arrays if _is_written(self._values[index], parameters[index])]
        for index in written:
            library_of(self._arrays[index]).wrote(self._arrays[index], self.stream)
        # As for a GEMM: a library that does not know the stream may read the result as soon as we return.
        deciding = [*self._arrays][:1] + written
        if self._is_streamless and any(self._described[index][1][5] & FOREIGN for index in deciding):
            streams.synchronize(self.device, self.stream)

    def _packed(self, index: int, parameter: Parameter) -> bytes:
        name, value, is_pointer = self._names[index], self._values[index], parameter.access != "value"
        if index not in self._described:
            return parameter.pack(name, 0 if value is None and is_pointer else value)
        address, signature = self._described[index]
        if type(value) is TensorMap:
            if is_pointer or (parameter.size, parameter.alignment % 64) != (MAP_BYTES, 0):
                raise ArgumentTypeError(
                    f"{name} is a TensorMap, which needs a struct of 128 bytes that is aligned to 64"
                )
            with driver.on_device(self.device):
                return value.encode(view_of(name, signature), address)
        if not is_pointer:
            raise ArgumentTypeError(f"{name} is {parameter.element} and no pointer, so it cannot take an array")
        parameter.check_dtype(name, signature[2])
        if parameter.access == "write" and (signature[5] & READ_ONLY or library_of(value).is_immutable):
            raise ArgumentError(f"{name} is read-only, but the kernel's pointer is not const")
        return parameter.pack(name, address)


def _is_written(value: Any, parameter: Parameter) -> bool:
    return not value.read_only if type(value) is TensorMap else parameter.access == "write"


@functools.cache
def _names(entry: str, count: int) -> list[str]:
    return [f"argument {index} of {entry}" for index in range(count)]
