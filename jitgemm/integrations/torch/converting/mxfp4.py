"""gpt-oss's MXFP4 experts, which transformers keeps in the layout of its Triton kernels."""

from typing import Any

import torch
from torch import Tensor

from jitgemm.errors import UnsupportedError
from jitgemm.integrations.torch.converting.change import (
    Adapter,
    Change,
    Context,
    Left,
    check_untouched,
    class_name,
    dtype_of,
)
from jitgemm.integrations.torch.converting.symbols import activation_of
from jitgemm.integrations.torch.experts import moe
from jitgemm.integrations.torch.served import HALVES, Served
from jitgemm.packing.weight import PackedWeight
from jitgemm.spec.problem import Problem

_NAMES = ("gate_up_proj", "down_proj")


class Mxfp4Experts(Served, Adapter):
    """The Triton tensors go to host memory, where `save_pretrained` still finds them."""

    _activation: str
    _packed: tuple[PackedWeight, ...] = ()
    _has_fallback = False

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if not self._packed:
            raise UnsupportedError("converted MXFP4 experts run only on a GPU; move the model back to one")
        options = {name: value for name, value in self._options().items() if name != "constant_b"}
        biases = {"gate_up_bias": self.gate_up_proj_bias, "down_bias": self.down_proj_bias}
        gate_up, down = self._packed
        return moe(
            hidden_states, gate_up, down, top_k_index, top_k_weights, activation=self._activation, **biases, **options
        )

    def _settle(self) -> None:
        bias = self.down_proj_bias
        if not bias.is_cuda:
            self._packed = ()
        elif not self._packed or self._packed[0].device != bias.get_device():
            with torch.inference_mode(False):
                self._packed = tuple(self._pack(name, bias.device) for name in _NAMES)

    def _pack(self, name: str, device: Any) -> PackedWeight:
        n = getattr(self, f"{name}_bias").shape[1]
        k = self.hidden_size if name == _NAMES[0] else self.intermediate_size
        stored = getattr(self, name).storage, getattr(self, f"{name}_precision_config").weight_scale.storage
        codes, scales = (each.layout.unswizzle_data(each.data.to(device)).mT[:, :n] for each in stored)
        tensors = {"blocks": codes[..., : k // 2].unflatten(2, (k // 32, 16)), "scales": scales[..., : k // 32]}
        packed = PackedWeight.from_checkpoint(tensors, {"quant_method": "mxfp4"})
        for each in stored:
            each.data = each.data.cpu()
        return packed

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_packed": ()}


class Mxfp4Block(Adapter):
    """Its own forward routes with Triton's kernels, in a form that only they read."""

    _has_fallback = False

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        logits, weights, ids = self.router(x)
        return self.experts(x, ids, weights).view(hidden_states.shape), logits

    def _settle(self) -> None:
        self.__dict__.pop("forward", None)


def change_of(module: Any, context: Context) -> Change | None:
    if class_name(module) != "transformers.Mxfp4GptOssExperts":
        return None
    check_untouched(module)
    block: Any = context.parents.get(module)
    if class_name(getattr(block, "router", None)) != "transformers.GptOssTopKRouter":
        raise Left("it must be converted together with its router")
    check_untouched(block, has_own_forward=getattr(vars(block).get("forward"), "__name__", "") == "mlp_forward")
    if module.gate_up_proj_precision_config is None or hasattr(block, "_is_hooked") or hasattr(module, "_is_hooked"):
        raise Left("its tensors are sharded, or not loaded")
    if context.dtype not in HALVES:
        raise Left(f"an expert layer takes bf16 or fp16, not {context.dtype}")

    def clamped_swiglu(gate: Any, up: Any) -> Any:
        gate, up = gate.clamp(max=module.limit), up.clamp(-module.limit, module.limit)
        return (up + 1) * (gate * torch.sigmoid(gate * module.alpha))

    activation, bias = activation_of(clamped_swiglu, "interleaved"), module.down_proj_bias
    sizes = module.hidden_size, module.intermediate_size, module.num_experts, block.router.top_k
    biases = {"bias_dtype": dtype_of(module.gate_up_proj_bias), "down_bias_dtype": dtype_of(bias)}
    problem = Problem.moe(1, *sizes, context.dtype, activation=activation, b_format="mxfp4", **biases)
    companion = Change(block, Mxfp4Block, [], bias)
    return Change(module, Mxfp4Experts, [problem], bias, {"_activation": activation}, [companion])
