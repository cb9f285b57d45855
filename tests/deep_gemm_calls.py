"""DeepGEMM's calls as servers make them, on inputs whose results are exact. Each takes the module to call."""

import functools

N, K = 384, 512
SIZES, ALIGNMENT, CAPACITY = (130, 0, 77, 256), 128, 256
UNWRITTEN = -12288


def operand(device, is_fp8, *shape, block_rows=1):
    """(the argument, the values that it stands for)."""
    import torch

    generator = torch.Generator().manual_seed(sum(shape))
    values = torch.randint(-2, 3, shape, generator=generator).double()
    if not is_fp8:
        return values.to(device, torch.bfloat16), values
    *groups, rows, k = shape
    scales = 2.0 ** torch.randint(-1, 2, (*groups, rows // block_rows, k // 128), generator=generator)
    pair = values.to(torch.float8_e4m3fn).to(device), scales.to(device)
    return pair, values * scales.repeat_interleave(block_rows, -2).repeat_interleave(128, -1)


def dense(name, module, device, m=77, adds=False):
    """Returns (what was found, what should have been), as the others do."""
    import torch

    is_fp8, form = "fp8" in name, name[-2:]
    (a, x), (b, w) = operand(device, is_fp8, m, K), operand(device, is_fp8, N, K, block_rows=128)
    a, b = a.T.contiguous() if form[0] == "t" else a, b.T.contiguous() if form[1] == "n" else b
    d = torch.full((m, N), 3, device=device, dtype=torch.float32 if adds else torch.bfloat16)
    assert getattr(module, name)(a, b, d, *[d] * adds) is None
    return d.cpu(), (x @ w.T + 3 * adds).to(d.dtype)


def contiguous(name, module, device, by_sums=False, alignment=ALIGNMENT):
    import torch

    indices, ends = [], []
    for group, size in enumerate(SIZES):
        ends.append(len(indices) + size)
        indices += [group] * size + [-1] * (-size % alignment)
    indices = torch.tensor(indices + [-1] * alignment, dtype=torch.int32)
    (a, x), (b, w) = _operands(name, device, len(indices))
    d = torch.full((len(indices), N), UNWRITTEN, device=device, dtype=torch.bfloat16)
    layout = torch.tensor(ends, dtype=torch.int32) if by_sums else indices
    b = b.mT.contiguous() if "_nn_" in name else b
    getattr(module, name)(a, b, d, layout.to(device), use_psum_layout=by_sums)
    expected = torch.cat([x[indices == group] @ w[group].T for group in range(len(SIZES))])
    return d.cpu()[indices >= 0], expected.to(d.dtype)


def masked(name, module, device, expected_m=100):
    import torch

    (a, x), (b, w) = _operands(name, device, len(SIZES), CAPACITY)
    d = torch.full((len(SIZES), CAPACITY, N), UNWRITTEN, device=device, dtype=torch.bfloat16)
    counts = torch.tensor(SIZES, dtype=torch.int32)
    getattr(module, name)(a, b, d, counts.to(device), expected_m)
    live = torch.arange(CAPACITY) < counts[:, None]
    return d.cpu()[live], (x @ w.mT)[live].to(d.dtype)


def _operands(name, device, *rows):
    return operand(device, "fp8" in name, *rows, K), operand(device, "fp8" in name, len(SIZES), N, K, block_rows=128)


def _call(kind, name, **options):
    return " ".join((name, *options)), functools.partial(kind, name, **options)


# Those that vLLM and SGLang make. Each costs DeepGEMM a compile of some seconds.
SERVED = dict(
    [
        _call(dense, "fp8_gemm_nt"),
        _call(dense, "bf16_gemm_nt", adds=True),
        _call(contiguous, "m_grouped_fp8_gemm_nt_contiguous"),
        _call(contiguous, "m_grouped_fp8_gemm_nt_contiguous", by_sums=True),
        _call(contiguous, "m_grouped_bf16_gemm_nt_contiguous"),
        _call(masked, "fp8_m_grouped_gemm_nt_masked"),
        _call(masked, "m_grouped_bf16_gemm_nt_masked"),
    ]
)
CALLS = SERVED | dict(
    [
        *(_call(dense, f"bf16_gemm_{form}", m=80) for form in ("nn", "tn", "tt")),
        _call(dense, "fp8_fp4_gemm_nt", m=1),
        _call(contiguous, "m_grouped_bf16_gemm_nn_contiguous", by_sums=True),
        _call(masked, "m_grouped_fp8_gemm_nt_masked", expected_m=1),
    ]
)
