"""Reads and writes DLPack capsules."""

import ctypes
from typing import Any

from jitgemm.arrays.view import numpy_stand_in
from jitgemm.spec.formats import DTYPES

CPU, CUDA, CUDA_MANAGED = 1, 2, 13
CUDA_DEVICE_TYPES = (CUDA, CUDA_MANAGED)

_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_FP8_CODES = {10: "e4m3", 12: "e5m2"}
_READ_ONLY, _COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, since the attributes of ctypes.pythonapi are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def read(array: Any, stream: int | None) -> tuple[int, tuple[int, ...], tuple[int, ...] | None, str, bool, Any]:
    """(address, shape, strides, dtype, read-only, capsule). The capsule keeps the memory alive."""
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # a producer from before DLPack 1.0
        capsule = array.__dlpack__(stream=stream)
    tensor, flags = _open(capsule)
    if flags & _COPIED:
        raise BufferError("it gave a temporary copy")
    kind = _TYPE_CODES.get(tensor.type_code, f"DLPack type {tensor.type_code}, bits ")
    dtype = _FP8_CODES.get(tensor.type_code, f"{kind}{tensor.bits}")
    # CuPy divides a negative stride in bytes as if it were unsigned. Going back to 64-bit bytes undoes that.
    size = max(1, tensor.bits * tensor.lanes // 8)
    strides = tensor.strides and tuple(
        ctypes.c_int64(each * size).value // size for each in tensor.strides[: tensor.ndim]
    )
    return (
        tensor.data + tensor.byte_offset,
        tuple(tensor.shape[: tensor.ndim]),
        strides or None,
        dtype if tensor.lanes == 1 else f"{dtype}x{tensor.lanes}",
        bool(flags & _READ_ONLY),
        capsule,
    )


def export(address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str, device: int, owner: Any) -> Any:
    """NumPy makes the capsule and we relabel it: a deleter has to be C, since it can run while Python shuts down."""
    capsule = numpy_stand_in(address, shape, strides, dtype, owner).__dlpack__()
    tensor, _ = _open(capsule)
    tensor.data, tensor.device_type, tensor.device_id = address, CUDA, device
    long_name = DTYPES[dtype].long_name
    tensor.type_code = next(
        code for code, kind in (_FP8_CODES | _TYPE_CODES).items() if kind == dtype or long_name.startswith(kind)
    )
    return capsule


def _open(capsule: Any) -> tuple[_Tensor, int]:
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return _Tensor.from_address(address), 0
    versioned = _Versioned.from_address(address)
    if name != b"dltensor_versioned" or versioned.version[0] != 1:
        raise BufferError("its capsule is not DLPack 0 or 1")
    return versioned.tensor, versioned.flags
