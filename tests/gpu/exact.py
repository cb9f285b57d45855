"""Exact checks: small integers in, NaN in all padding, guard bands around the output, and a bitwise comparison."""

import jitgemm
from jitgemm.spec.formats import DTYPES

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
    a, _ = embedded(integers(batch, m, k, dtype=dtype), layouts[0], in_pad)
    b, _ = embedded(integers(batch, k, n, dtype=dtype), layouts[1], in_pad)
    gated = options.get("activation") == "swiglu"
    unwritten = torch.full(
        (batch, m, n // (1 + gated)), poison(dtype_of(out_dtype)), device="cuda", dtype=dtype_of(out_dtype)
    )
    out, buffer = embedded(unwritten, layouts[2], out_pad, SENTINEL, out_shift)

    expected = options.get("alpha", 1) * (a.double() @ b.double())
    if c_dtype:
        options["c"], _ = embedded(integers(batch, m, n, dtype=c_dtype), layouts[2], pad=3)
        expected += options.get("beta", 1) * options["c"].double()
    if bias_dtype:
        options["bias"] = embedded(integers(1, 1, n, dtype=bias_dtype))[0][0, 0]
        expected += options["bias"].double()
    if options.get("activation") == "relu":
        expected = expected.relu()
    if gated:
        expected = torch.nn.functional.silu(expected[..., : n // 2]) * expected[..., n // 2 :]

    assert jitgemm.gemm(a, b, out=out, **options) is out
    if gated:  # its factors are exact, and silu is not
        rounding = torch.finfo(out.dtype)
        close = torch.isclose(out.double(), expected.to(out.dtype).double(), rounding.eps + 2e-5, rounding.tiny + 1e-20)
        wrong = (~close).nonzero()
    else:
        wrong = (out != expected.float().to(out.dtype)).nonzero()
    assert not len(wrong), f"{len(wrong)} wrong elements, from {wrong[0].tolist()} to {wrong[-1].tolist()}"
    out.fill_(SENTINEL)
    stray = (buffer != SENTINEL).nonzero()
    assert not len(stray), f"{len(stray)} elements outside out were written, from offset {stray[0].item() - GUARD}"
