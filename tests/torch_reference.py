"""What jitgemm's calls compute, in plain torch."""

GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}


def activate(z, activation):
    from torch.nn import functional

    if activation in GATES:
        gate, up = z.chunk(2, -1)
        return activate(gate, GATES[activation]) * up
    if activation == "gelu_tanh":
        return functional.gelu(z, approximate="tanh")
    return getattr(functional, activation)(z) if activation else z


def gemm(a, b, c=None, *, alpha=1.0, beta=1.0, bias=None, activation=None, out_dtype=None, **_):
    z = alpha * (a.double() @ b.double()) + (0 if c is None else beta * c) + (0 if bias is None else bias)
    return activate(z, activation).to(out_dtype or a.dtype).contiguous()


def linear(x, weight, bias=None, **options):
    return gemm(x, weight.T, bias=bias, **options)


def grouped_gradients(grouped_gemm, device, k_major=True, bias_shape=None, activation=None):
    """(found, expected) for the result and each gradient, on small integers. The last rows belong to no group."""
    import torch

    ends, generator = (5, 5, 18), torch.Generator().manual_seed(0)
    shapes = [(24, 32), (3, 16, 32) if k_major else (3, 32, 16), *([bias_shape] if bias_shape else [])]
    exact = [torch.randint(-1, 2, shape, generator=generator).double().requires_grad_() for shape in shapes]
    leaves = [each.detach().to(device, torch.float16).requires_grad_() for each in exact]
    grad = torch.randint(-1, 2, (ends[-1], 16), generator=generator)

    def operands(a, b, bias=None):
        return a, b.mT if k_major else b, bias

    a, b, bias = operands(*leaves)
    offsets = torch.tensor(ends, dtype=torch.int32, device=device)
    found = grouped_gemm(a, b, offsets=offsets, bias=bias, activation=activation)[: ends[-1]]
    a, b, bias = operands(*exact)
    bounds = enumerate(zip((0, *ends), ends, strict=False))
    parts = [a[first:end] @ b[g] + (0 if bias is None else bias.expand(3, 16)[g]) for g, (first, end) in bounds]
    expected = activate(torch.cat(parts), activation)
    results = [(y, *torch.autograd.grad(y, xs, grad.to(y))) for y, xs in ((found, leaves), (expected, exact))]
    return [(ours.double().cpu(), theirs) for ours, theirs in zip(*results, strict=True)]
