"""Calls on NumPy arrays, which run on copies."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jitgemm.arrays.array import Array
from jitgemm.arrays.host import download, numpy_dtype, upload
from jitgemm.arrays.library import library_of
from jitgemm.arrays.view import BYTE_STRIDES, HOST, READ_ONLY, Signature, View
from jitgemm.dispatch import overlap
from jitgemm.dispatch.epilogue_operands import is_number, slot_names
from jitgemm.dispatch.forms import PACKING, Form
from jitgemm.dispatch.images import checked_weight_layout
from jitgemm.dispatch.prepared import scalar
from jitgemm.dispatch.product import Product
from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.gpu import driver
from jitgemm.gpu.lifetimes import keeper
from jitgemm.spec.formats import epilogue_dtype
from jitgemm.spec.operands import OPERANDS, SLOTS

_WRITTEN = ("out", "scale_out")


def on_copies(execute: Callable[..., Any], form: Form, given: dict[str, Any], keywords: dict[str, Any]) -> Any:
    numbers = {name: x for name, x in given.items() if name in SLOTS and is_number(x)}
    arrays = {
        name: np.asarray(x) if isinstance(x, np.generic) else x for name, x in given.items() if name not in numbers
    }
    if (out := arrays["out"]) is None:
        del arrays["out"]
    b = arrays["b"]
    if checked_weight_layout(keywords.get("weight_layout")) == "kcrs" and isinstance(b, np.ndarray) and b.ndim == 4:
        arrays["b"], keywords["weight_layout"] = b.transpose(0, 2, 3, 1).copy(), "krsc"
    # A packed weight is on a GPU already, which is then the call's.
    on_gpu = {"b": arrays.pop("b")} if PACKING in keywords else {}
    # Mistakes are reported before anything is copied, and on machines with no GPU too.
    signatures = {name: host_signature(form.name_of(name, keywords), array) for name, array in arrays.items()}
    if on_gpu:
        signatures["b"] = ((keywords[PACKING].nbytes,), None, "int8", HOST, 0, 0)
    product, _ = form.read(signatures, keywords)
    out_dtype, names = product.fields["out_dtype"], slot_names(keywords.get("activation"))
    named_numbers = {f"the operand {names[slot]}": value for slot, value in numbers.items()}
    for name, value in ({name: keywords[name] for name in ("alpha", "beta")} | named_numbers).items():
        scalar(name, value, epilogue_dtype(out_dtype))
    results = results_on_host(product, arrays)
    if 0 in product.views.out.shape:
        return results if product.views.scale_out else results[0]

    device = library_of(b).describe(b, "b", None, [])[1][3] if on_gpu else driver.current_device()
    copy = _upload_packed if product.window else upload  # a filter's taps must stay evenly spaced
    copies = {name: copy(array, device) for name, array in arrays.items() if name not in _WRITTEN} | on_gpu
    if copied := {names[slot]: copies.pop(slot) for slot in names if slot in copies}:
        keywords["operands"] = {**keywords["operands"], **copied}
    kept: Any = None
    if out is not None and "groups" in arrays:  # rows that no group owns keep their values
        kept = tuple(_upload_packed(each, device) for each in results)
        kept = kept if product.views.scale_out else kept[0]
    return filled(
        results, execute(form, copies.pop("a"), copies.pop("b"), kept, keywords | copies | {"out_dtype": out_dtype})
    )


def results_on_host(product: Product, arrays: Mapping[str, Any]) -> tuple[Any, ...]:
    """The caller's, once they are checked, or new ones."""
    views = {name: view for name, view in zip(_WRITTEN, (product.result, product.views.scale_out), strict=True) if view}
    if "out" not in arrays:
        return tuple(map(new_on_host, views.values()))
    for view in views.values():
        overlap.check_distinct_elements(view)
    overlap.check_out_is_separate(product.in_memory, *(arrays[x].ctypes.data if x in arrays else 0 for x in OPERANDS))
    return tuple(arrays[name] for name in views)


def new_on_host(view: View) -> Any:
    return np.empty(view.shape, numpy_dtype(view.dtype))


def filled(results: tuple[Any, ...], on_gpu: Any) -> Any:
    for host, array in zip(results, on_gpu if len(results) > 1 else (on_gpu,), strict=True):
        host[...] = download(array)
    keeper.release_finished()  # so that the copies are freed as the call ends
    return results if len(results) > 1 else results[0]


def _upload_packed(host: Any, device: int) -> Array:
    flat = upload(host.ravel(), device)
    return Array(flat.pointer, host.shape, flat.dtype, device=device, owner=flat, stream=flat.stream)


def host_signature(name: str, array: Any) -> Signature:
    if "numpy.ma" in sys.modules and isinstance(array, np.ma.MaskedArray):  # asking for np.ma would import it
        raise ArgumentTypeError(f"{name} is masked, and jitgemm would ignore the mask; fill it in first")
    if not isinstance(array, np.ndarray):
        raise ArgumentError(
            f"{name} is a {type(array).__name__}, but the first operand is a NumPy array on the CPU; pass only NumPy "
            "arrays, or move every operand to the GPU"
        )
    return array.shape, array.strides, array.dtype, HOST, 0, BYTE_STRIDES | READ_ONLY * (not array.flags.writeable)
