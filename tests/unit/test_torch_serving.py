"""The plugins' proof that an activation can be fused."""

import pytest

torch = pytest.importorskip("torch")

from jitgemm.integrations.serving.fusion import sole_consumer  # noqa: E402


def plain(mlp, x):
    return mlp.down_proj(mlp.act(mlp.gate_up_proj(x)))


def with_a_bias_that_is_dropped(mlp, x, unused=None):
    both, _ = mlp.gate_up_proj(x)
    return mlp.down_proj(mlp.act(both))


def with_a_bias_that_is_added(mlp, x):
    both, bias = mlp.gate_up_proj(x)
    return mlp.act(both + bias)


def scaled_in_place(mlp, x):
    both = mlp.gate_up_proj(x)
    both[:, :2].mul_(2)
    return mlp.act(both)


def with_the_activation_twice(mlp, x):
    return mlp.act(mlp.act(mlp.gate_up_proj(x)))


def branching_on_the_input(mlp, x):
    return mlp.act(mlp.gate_up_proj(x)) if x.shape[0] else x


@pytest.mark.parametrize(
    ("forward", "consumer"),
    [
        (plain, "act"),
        (with_a_bias_that_is_dropped, "act"),
        (with_a_bias_that_is_added, None),
        (scaled_in_place, None),
        (with_the_activation_twice, None),
        (branching_on_the_input, None),
    ],
)
def test_only_an_activation_that_alone_takes_the_whole_result_is_found(forward, consumer):
    mlp = type("Mlp", (torch.nn.Module,), {"forward": plain})()
    mlp.gate_up_proj, mlp.act, mlp.down_proj = torch.nn.Linear(4, 8), torch.nn.GLU(), torch.nn.Linear(4, 4)
    mlp.forward = forward.__get__(mlp)  # as vLLM replaces it
    assert sole_consumer(mlp, "gate_up_proj") == consumer
