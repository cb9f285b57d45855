"""What jitgemm's calls compute, in plain torch."""


def activate(z, activation):
    from torch.nn import functional

    if activation == "swiglu":
        gate, up = z.chunk(2, -1)
        return functional.silu(gate) * up
    if activation == "gelu_tanh":
        return functional.gelu(z, approximate="tanh")
    return getattr(functional, activation)(z) if activation else z


def gemm(a, b, c=None, *, alpha=1.0, beta=1.0, bias=None, activation=None, out_dtype=None, **_):
    z = alpha * (a.double() @ b.double()) + (0 if c is None else beta * c) + (0 if bias is None else bias)
    return activate(z, activation).to(out_dtype or a.dtype).contiguous()


def linear(x, weight, bias=None, **options):
    return gemm(x, weight.T, bias=bias, **options)
