"""torch's own OpInfo samples, through the integration's functions."""

import pytest

NAMES = ("matmul", "addmm", "bmm", "nn.functional.linear")


def check_samples(torch, name, device, dtype, **tolerances):
    """Results and gradients, twice each, since a repeated call takes a shorter way."""
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    from jitgemm.integrations.torch import gemm, linear

    ours = {"addmm": lambda c, a, b, **factors: gemm(a, b, c, **factors), "nn.functional.linear": linear}.get(
        name, gemm
    )
    info = next(each for each in op_db if each.name == name and not each.variant_test_name)
    samples = list(info.sample_inputs(device, dtype, requires_grad=True))
    assert samples
    for sample in [*samples, *(each.noncontiguous() for each in samples)]:
        inputs = sample.input, *sample.args
        wanted = [each for each in inputs if each is not None]
        expected = info.op(*inputs, **sample.kwargs)
        grad = torch.randn_like(expected)
        for _ in range(2):
            results = ours(*inputs, **sample.kwargs), expected
            outcomes = ([y, *torch.autograd.grad(y, wanted, grad, retain_graph=True)] for y in results)
            torch.testing.assert_close(*outcomes, **tolerances, msg=lambda text, at=sample: f"{at.summary()}: {text}")
        on_meta = [None if each is None else each.to("meta") for each in inputs]
        assert ours(*on_meta, **sample.kwargs).shape == expected.shape
