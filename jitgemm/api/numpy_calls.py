"""Calls on NumPy arrays, which run on copies."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgemm.api import overlap
from jitgemm.api.calls import NO_SIGNATURES, Settings, execute
from jitgemm.api.prepared import check_out_is_separate, scalar
from jitgemm.runtime import driver
from jitgemm.runtime.arrays.array import Array
from jitgemm.runtime.arrays.host import download, numpy_dtype, upload
from jitgemm.runtime.arrays.view import BYTE_STRIDES, HOST, READ_ONLY, Signature
from jitgemm.runtime.lifetimes import keeper
from jitgemm.spec import checks
from jitgemm.spec.dtypes import epilogue_dtype
from jitgemm.spec.errors import ArgumentError, ArgumentTypeError
from jitgemm.spec.problem import ACTIVATIONS


def execute_on_copies(
    a: Any,
    b: Any,
    out: Any,
    extras: Sequence[Any] | None,
    alpha: Any,
    beta: Any,
    stream: int | None,
    settings: Settings,
) -> Any:
    extras = extras and [np.asarray(x) if isinstance(x, np.generic) else x for x in extras]
    if settings.weight_layout == "kcrs" and isinstance(b, np.ndarray) and b.ndim == 4:
        b, settings = b.transpose(0, 2, 3, 1).copy(), settings._replace(weight_layout="krsc")
    # Mistakes are reported before anything is copied, and on machines with no GPU too.
    arrays = (a, b, out, *(extras or NO_SIGNATURES))
    signatures = tuple(_signature(name, array) for name, array in zip(settings.names, arrays, strict=True))
    product = settings.product(signatures)
    settings.options()
    arithmetic = epilogue_dtype(product.out.dtype)
    alpha, beta = scalar("alpha", alpha, arithmetic), scalar("beta", beta, arithmetic)
    if settings.activation is not None:
        checks.choice("activation", settings.activation, ACTIVATIONS)
    result_dtype = numpy_dtype(product.out.dtype)
    if out is not None:
        overlap.check_distinct_elements(product.out)
        check_out_is_separate(product, *(0 if array is None else array.ctypes.data for array in arrays))
    if 0 in product.out.shape:
        return np.empty(product.out.shape, result_dtype) if out is None else out

    device = driver.current_device()
    copy = _upload_packed if product.window else upload  # a filter's taps must stay evenly spaced
    a, b, *copies = (None if array is None else copy(array, device) for array in (a, b, *(extras or ())))
    kept = None
    if out is not None and product.grouping:  # rows that no group owns keep their values
        kept = _upload_packed(out, device)
    result = download(
        execute(a, b, kept, copies or None, alpha, beta, stream, settings._replace(out_dtype=product.out.dtype))
    )
    keeper.release_finished()  # so that the copies are freed as this call ends
    if out is None:
        return result
    out[...] = result
    return out


def _upload_packed(host: Any, device: int) -> Array:
    flat = upload(host.ravel(), device)
    return Array(flat.pointer, host.shape, flat.dtype, device=device, owner=flat, stream=flat.stream)


def _signature(name: str, array: Any) -> Signature | None:
    if array is None:
        return None
    if "numpy.ma" in sys.modules and isinstance(array, np.ma.MaskedArray):  # asking for np.ma would import it
        raise ArgumentTypeError(f"{name} is masked, and jitgemm would ignore the mask; fill it in first")
    if not isinstance(array, np.ndarray):
        raise ArgumentError(
            f"{name} is a {type(array).__name__}, but the first operand is a NumPy array on the CPU; pass only NumPy "
            "arrays, or move every operand to the GPU"
        )
    return array.shape, array.strides, array.dtype, HOST, 0, BYTE_STRIDES | READ_ONLY * (not array.flags.writeable)
