"""A drop-in `torch.nn.Linear`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from jitgemm.integrations.torch.functional import linear
from jitgemm.integrations.torch.operator import COMMON
from jitgemm.spec import checks
from jitgemm.spec.epilogues import Epilogue, activation_text
from jitgemm.spec.options import OPTIONS, Options

_OPTIONS = [name for name in COMMON if name in OPTIONS and name != "dynamic"]
ATTRIBUTES = {"activation": None} | {name: OPTIONS[name].default for name in _OPTIONS}


class Linear(torch.nn.Linear):  # type: ignore[misc]
    """`torch.nn.Linear`, with its parameters and state dict. The options are those of `linear`, and are attributes."""

    __module__ = "jitgemm.integrations.torch"  # pickles name the public place

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | Epilogue | None = None,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = None if activation is None else activation_text("activation", activation)
        self.__dict__.update(layer_options("Linear", options))

    def forward(self, input: Tensor, *, operands: Mapping[str, Any] | None = None) -> Tensor:
        return linear(input, self.weight, self.bias, operands=operands, **self._chosen())

    def extra_repr(self) -> str:
        return ", ".join([super().extra_repr(), *(f"{name}={value!r}" for name, value in self._chosen().items())])

    def _chosen(self) -> dict[str, Any]:
        return {name: value for name, default in ATTRIBUTES.items() if (value := getattr(self, name)) is not default}

    def _get_name(self) -> str:
        return "jitgemm.Linear"  # so that printing a model shows what was converted


# On the class, so that a layer has them however it was made: converted, or unpickled from an earlier release.
for _name, _default in ATTRIBUTES.items():
    setattr(Linear, _name, _default)


def layer_options(function: str, given: dict[str, Any]) -> dict[str, Any]:
    """Checked, and with the defaults of those that are not given."""
    checks.keywords(function, given, _OPTIONS)
    return {name: getattr(Options(**given), name) for name in _OPTIONS}
