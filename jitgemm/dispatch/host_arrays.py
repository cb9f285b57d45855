"""Calls on NumPy arrays, which run on copies."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgemm.arrays.array import Array
from jitgemm.arrays.host import download, numpy_dtype, upload
from jitgemm.arrays.library import library_of
from jitgemm.arrays.view import BYTE_STRIDES, HOST, READ_ONLY, Signature
from jitgemm.dispatch import overlap
from jitgemm.dispatch.forms import PACKING, Form
from jitgemm.dispatch.images import checked_weight_layout
from jitgemm.dispatch.prepared import scalar
from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.gpu import driver
from jitgemm.gpu.lifetimes import keeper
from jitgemm.spec import checks
from jitgemm.spec.epilogues import EPILOGUES
from jitgemm.spec.formats import epilogue_dtype
from jitgemm.spec.operands import OPERANDS


def on_copies(execute: Callable[..., Array], form: Form, given: dict[str, Any], keywords: dict[str, Any]) -> Any:
    arrays = {name: np.asarray(x) if isinstance(x, np.generic) else x for name, x in given.items()}
    if (out := arrays["out"]) is None:
        del arrays["out"]
    b = arrays["b"]
    if checked_weight_layout(keywords.get("weight_layout")) == "kcrs" and isinstance(b, np.ndarray) and b.ndim == 4:
        arrays["b"], keywords["weight_layout"] = b.transpose(0, 2, 3, 1).copy(), "krsc"
    # A packed weight is on a GPU already, which is then the call's.
    on_gpu = {"b": arrays.pop("b")} if PACKING in keywords else {}
    # Mistakes are reported before anything is copied, and on machines with no GPU too.
    signatures = {name: _signature(form.name_of(name, keywords), array) for name, array in arrays.items()}
    if on_gpu:
        signatures["b"] = ((keywords[PACKING].nbytes,), None, "int8", HOST, 0, 0)
    product, _ = form.read(signatures, keywords)
    result = product.views.out
    for name in ("alpha", "beta"):
        scalar(name, keywords[name], epilogue_dtype(result.dtype))
    if keywords.get("activation") is not None:
        checks.choice("activation", keywords["activation"], EPILOGUES)
    result_dtype = numpy_dtype(result.dtype)
    if out is not None:
        overlap.check_distinct_elements(result)
        addresses = (arrays[name].ctypes.data if name in arrays else 0 for name in OPERANDS)
        overlap.check_out_is_separate(product.in_memory, *addresses)
    if 0 in result.shape:
        return np.empty(result.shape, result_dtype) if out is None else out

    device = library_of(b).describe(b, "b", None, [])[1][3] if on_gpu else driver.current_device()
    copy = _upload_packed if product.window else upload  # a filter's taps must stay evenly spaced
    copies = {name: copy(array, device) for name, array in arrays.items() if name != "out"} | on_gpu
    # Rows that no group owns keep their values.
    kept = _upload_packed(out, device) if out is not None and "groups" in arrays else None
    values = download(
        execute(form, copies.pop("a"), copies.pop("b"), kept, keywords | copies | {"out_dtype": result.dtype})
    )
    keeper.release_finished()  # so that the copies are freed as this call ends
    if out is None:
        return values
    out[...] = values
    return out


def _upload_packed(host: Any, device: int) -> Array:
    flat = upload(host.ravel(), device)
    return Array(flat.pointer, host.shape, flat.dtype, device=device, owner=flat, stream=flat.stream)


def _signature(name: str, array: Any) -> Signature:
    if "numpy.ma" in sys.modules and isinstance(array, np.ma.MaskedArray):  # asking for np.ma would import it
        raise ArgumentTypeError(f"{name} is masked, and jitgemm would ignore the mask; fill it in first")
    if not isinstance(array, np.ndarray):
        raise ArgumentError(
            f"{name} is a {type(array).__name__}, but the first operand is a NumPy array on the CPU; pass only NumPy "
            "arrays, or move every operand to the GPU"
        )
    return array.shape, array.strides, array.dtype, HOST, 0, BYTE_STRIDES | READ_ONLY * (not array.flags.writeable)
