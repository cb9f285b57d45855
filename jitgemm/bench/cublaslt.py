"""cuBLASLt's matmul through ctypes, since torch runs only the first algorithm that the heuristic suggests."""

import ctypes
import os
import weakref
from ctypes import POINTER, byref, c_float, c_int, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

import torch

from jitgemm import process
from jitgemm.errors import Error

# From library_types.h, cublas_api.h and cublasLt.h, which agree on these in CUDA 12 and 13.
DATA_TYPES = {"fp16": 2, "bf16": 14}
_R_32F, _COMPUTE_32F, _OP_T = 0, 68, 1
_DESC_TRANSA, _DESC_SM_COUNT_TARGET, _PREF_MAX_WORKSPACE_BYTES = 3, 15, 1

_WORKSPACE_BYTES = 64 << 20
_MOST_ALGORITHMS = 16
_ONE, _ZERO = c_float(1), c_float(0)

Algorithm = c_uint64 * 8


class _Suggestion(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t."""

    _fields_ = (
        ("algorithm", Algorithm),
        ("workspace_bytes", c_size_t),
        ("status", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


_MADE, _MATRIX, _SCALAR = POINTER(c_void_p), (c_void_p, c_void_p), POINTER(c_float)  # a matrix: address and layout
_ATTRIBUTE = (c_void_p, c_int, c_void_p, c_size_t)

# Each returns a status.
_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "Create": (_MADE,),
    "MatmulDescCreate": (_MADE, c_int, c_int),
    "MatmulDescSetAttribute": _ATTRIBUTE,
    "MatmulDescDestroy": (c_void_p,),
    "MatmulPreferenceCreate": (_MADE,),
    "MatmulPreferenceSetAttribute": _ATTRIBUTE,
    "MatmulPreferenceDestroy": (c_void_p,),
    "MatrixLayoutCreate": (_MADE, c_int, c_uint64, c_uint64, c_int64),
    "MatrixLayoutDestroy": (c_void_p,),
    "MatmulAlgoGetHeuristic": (*[c_void_p] * 7, c_int, POINTER(_Suggestion), POINTER(c_int)),
    "Matmul": (
        *(c_void_p, c_void_p),  # the handle and the operation
        *(_SCALAR, *_MATRIX, *_MATRIX),  # alpha, A and B
        *(_SCALAR, *_MATRIX, *_MATRIX),  # beta, C and D
        *(POINTER(Algorithm), c_void_p, c_size_t, c_void_p),  # then the workspace, its size and the stream
    ),
}


class Refusal(Error):
    """A status other than success."""


class Matmul:
    """`out = a @ b` with fp32 sums, for tensors with the strides of these, at addresses aligned to 256 bytes.

    `a` and `out` are row-major and `b` is column-major. `sms` is how many SMs to plan for, or 0 for all.
    """

    def __init__(self, dtype: str, a: Any, b: Any, out: Any, sms: int = 0) -> None:
        (m, k), n = a.shape, b.shape[1]
        self._handle, self._operation = _handle(), self._made("MatmulDesc", _COMPUTE_32F, _R_32F)
        self._workspace = a.new_empty(_WORKSPACE_BYTES, dtype=torch.uint8)
        # cuBLASLt's matrices are column-major, so it computes the transpose: out.T = b.T @ a.T.
        _set("MatmulDesc", self._operation, _DESC_TRANSA, c_int32(_OP_T))
        _set("MatmulDesc", self._operation, _DESC_SM_COUNT_TARGET, c_int32(sms))
        self._of_b = self._made("MatrixLayout", DATA_TYPES[dtype], k, n, b.stride(1))
        self._of_a = self._made("MatrixLayout", DATA_TYPES[dtype], k, m, a.stride(0))
        self._of_out = self._made("MatrixLayout", DATA_TYPES[dtype], n, m, out.stride(0))

    def algorithms(self) -> list[Any]:
        """The heuristic's suggestions, its favourite first."""
        preference, found, count = self._made("MatmulPreference"), (_Suggestion * _MOST_ALGORITHMS)(), c_int()
        _set("MatmulPreference", preference, _PREF_MAX_WORKSPACE_BYTES, c_uint64(_WORKSPACE_BYTES))
        described = (self._operation, self._of_b, self._of_a, self._of_out, self._of_out, preference)
        _call("MatmulAlgoGetHeuristic", self._handle, *described, len(found), found, byref(count))
        return [each.algorithm for each in found[: count.value] if not each.status]

    def launch(self, algorithm: Any, a: Any, b: Any, out: Any) -> None:
        """On torch's current stream."""
        result = (out.data_ptr(), self._of_out)
        _call(
            "Matmul",
            *(self._handle, self._operation),
            *(byref(_ONE), b.data_ptr(), self._of_b, a.data_ptr(), self._of_a),
            *(byref(_ZERO), *result, *result),
            *(byref(algorithm), self._workspace.data_ptr(), _WORKSPACE_BYTES, torch.cuda.current_stream().cuda_stream),
        )

    def _made(self, kind: str, *arguments: int) -> c_void_p:
        _call(f"{kind}Create", byref(made := c_void_p()), *arguments)
        weakref.finalize(self, _functions()[f"{kind}Destroy"], made)
        return made


def _set(kind: str, described: c_void_p, attribute: int, value: Any) -> None:
    _call(f"{kind}SetAttribute", described, attribute, byref(value), ctypes.sizeof(value))


def _call(name: str, *arguments: Any) -> None:
    if status := _functions()[name](*arguments):
        raise Refusal(f"cublasLt{name} returned status {status}")


@process.once
def _handle() -> c_void_p:
    _call("Create", byref(handle := c_void_p()))
    return handle


@process.once
def _functions() -> dict[str, Any]:
    """Of the copy that torch has loaded, so that both peers are one release of cuBLAS."""
    major = str(torch.version.cuda).partition(".")[0]
    library = ctypes.CDLL(f"libcublasLt.so.{major}", os.RTLD_NOLOAD)
    return {
        name: ctypes.CFUNCTYPE(c_int, *parameters)((f"cublasLt{name}", library))
        for name, parameters in _PARAMETERS.items()
    }
