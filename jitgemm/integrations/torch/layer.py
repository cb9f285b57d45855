"""A drop-in `torch.nn.Linear`."""

from typing import Any

import torch
from torch import Tensor

from jitgemm.integrations.torch.functional import linear
from jitgemm.spec import checks
from jitgemm.spec.options import Options
from jitgemm.spec.problem import ACTIVATIONS


class Linear(torch.nn.Linear):  # type: ignore[misc]
    """`torch.nn.Linear`, with its parameters and state dict. The options are those of `linear`, and are attributes."""

    __module__ = "jitgemm.integrations.torch"  # pickles name the public place

    # On the class, so that a layer has them however it was made: converted, or unpickled from an earlier release.
    activation: str | None = None
    sm_count: int | None = None
    constant_b: bool = False
    batch_invariant: bool = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        sm_count: int | None = None,
        constant_b: bool = False,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = None if activation is None else checks.choice("activation", activation, ACTIVATIONS)
        set_options(self, Options(sm_count=sm_count, constant_b=constant_b, batch_invariant=batch_invariant))

    def forward(self, input: Tensor) -> Tensor:
        return linear(
            input,
            self.weight,
            self.bias,
            activation=self.activation,
            sm_count=self.sm_count,
            constant_b=self.constant_b,
            batch_invariant=self.batch_invariant,
        )

    def extra_repr(self) -> str:
        names = ("activation", "sm_count", "constant_b", "batch_invariant")
        chosen = [f"{name}={value!r}" for name in names if (value := getattr(self, name))]
        return ", ".join([super().extra_repr(), *chosen])

    def _get_name(self) -> str:
        return "jitgemm.Linear"  # so that printing a model shows what was converted


def set_options(layer: Linear, options: Options) -> None:
    layer.sm_count, layer.constant_b = options.sm_count, options.constant_b
    layer.batch_invariant = options.batch_invariant
