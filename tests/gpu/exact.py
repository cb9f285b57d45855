"""Exact checks: small integers in, NaN in all padding, guard bands around the output, and a bitwise comparison."""

import numpy as np

import jitgemm
from jitgemm.spec.formats import DTYPES
from jitgemm.testing.reference import Reference

GUARD = 256  # elements before and after each array
SENTINEL = -12288  # exact in every dtype, and beyond any result

ORDERS = {"row": (0, 1, 2), "col": (0, 2, 1), "interleaved": (1, 0, 2), "interleaved-col": (2, 0, 1)}


def dtype_of(name):
    import torch

    return getattr(torch, DTYPES[name].long_name)


def integers(*shape, dtype="bf16"):
    import torch

    return torch.randint(-2, 3, shape, device="cuda", dtype=torch.int8).to(dtype_of(dtype))


def poison(dtype):
    return float("nan") if dtype.is_floating_point else 99


def embedded(values, layout="row", pad=16, fill=None, shift=0):
    """(a view of `values`, its whole buffer), with `fill` or poison after every line and matrix and at both ends."""
    import torch

    order = ORDERS[layout]
    outer, lines, length = (values.shape[axis] for axis in order)
    pitch = -(-length // 16) * 16 + pad
    size = outer * (lines + 1) * pitch
    buffer = torch.full((2 * GUARD + size,), fill or poison(values.dtype), device="cuda", dtype=values.dtype)
    stored = buffer[GUARD + shift : GUARD + shift + size].view(outer, lines + 1, pitch)[:, :lines, :length]
    view = stored.permute(*(order.index(axis) for axis in range(3)))
    view.copy_(values)
    return view, buffer


def on_host(tensor):
    """In a dtype that NumPy has."""
    return (tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor).cpu().numpy()


def _multiply(a, b):
    """By torch, which keeps to one thread here. NumPy would start one for every core in each of pytest's workers."""
    import torch

    return (torch.from_numpy(a) @ torch.from_numpy(b)).numpy()


def expected_of(problem, arrays, out, options, **groups):
    """Rows of no group are expected to hold SENTINEL."""
    values = {name: on_host(array) for name, array in arrays.items()}
    factors = {name: options[name] for name in ("alpha", "beta") if name in options}
    before = np.full(out.shape, SENTINEL, on_host(out.new_empty(0)).dtype)
    return Reference(problem, values, **factors, **groups, exact_sums=True).whole(before, _multiply)


def faults_in(out, buffer, expected):
    """Also fills `out` with SENTINEL, as the rest of its buffer should be."""
    fault = expected.fault_in(on_host(out), unwritten=SENTINEL)
    out.fill_(SENTINEL)
    stray = (buffer != SENTINEL).nonzero()
    trespass = len(stray) and f"{len(stray)} elements outside out were written, from offset {stray[0].item() - GUARD}"
    return list(filter(None, (fault, trespass)))


def check(
    m,
    n,
    k,
    *,
    batch=1,
    dtype="bf16",
    out_dtype="fp32",
    layouts=("row", "col", "row"),
    in_pad=16,
    out_pad=8,
    out_shift=0,
    c_dtype=None,
    bias_dtype=None,
    **options,
):
    import torch

    torch.manual_seed(m + n + k)
    problem = jitgemm.Problem(m, n, k, dtype, batch=batch, out_dtype=out_dtype, activation=options.get("activation"))
    arrays = {
        name: embedded(integers(*problem.shape_of(name), dtype=dtype), layout, in_pad)[0]
        for name, layout in zip("ab", layouts, strict=False)
    }
    if c_dtype:
        arrays["c"], _ = embedded(integers(*problem.shape_of("c"), dtype=c_dtype), layouts[2], pad=3)
    if bias_dtype:
        arrays["bias"] = embedded(integers(1, 1, n, dtype=bias_dtype))[0][0, 0]
    kind = dtype_of(out_dtype)
    unwritten = torch.full(problem.shape_of("out"), poison(kind), device="cuda", dtype=kind)
    out, buffer = embedded(unwritten, layouts[2], out_pad, SENTINEL, out_shift)

    assert jitgemm.gemm(**arrays, out=out, **options) is out
    faults = faults_in(out, buffer, expected_of(problem, arrays, out, options))
    assert not faults, "\n".join(faults)
