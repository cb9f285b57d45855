"""Reads from a layer's quantisation method how SGLang holds its weights."""

from typing import Any

from torch import Tensor

from jitgemm.integrations.serving import weights
from jitgemm.integrations.serving.weights import Coded, Form, InPlace, by_row
from jitgemm.workloads.served import Left

# By the exact name of the class, since a subclass may compute something else.
_PLAIN = ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod")
_FP8 = ("Fp8LinearMethod", "CompressedTensorsW8A8Fp8", "ModelOptFp8LinearMethod", "W8A8Fp8LinearMethod")
_FP8_EXPERTS = ("Fp8MoEMethod", "CompressedTensorsW8A8Fp8MoE", "ModelOptFp8MoEMethod", "W8A8FP8MoEMethod")
_PREFIXES = ("w13_", "w2_")
ROW_SCALE = "_row_scale"  # ends the name of a copy that `widen_scales` makes


class _ByColumn(InPlace):
    """An FP8 weight that SGLang quantised as it loaded, whose scales it holds as [1, N]."""

    def tensors(self, layer: Any) -> tuple[Tensor, Tensor | None]:
        weight, scales = super().tensors(layer)
        return weight, None if scales is None else scales[0]


def _method_of(layer: Any) -> tuple[str, Any]:
    method = layer.quant_method
    if type(method).__name__ in ("CompressedTensorsLinearMethod", "CompressedTensorsFusedMoEMethod"):
        method = layer.scheme
    return type(method).__name__, method


def coded_linear(layer: Any) -> Coded | None:
    """For a weight that is packed from the checkpoint's tensors, in place of SGLang's own processing."""
    name, method = _method_of(layer)
    match name:
        case "AWQLinearMethod":
            return weights.awq(method.quant_config.group_size)
        case "GPTQMarlinLinearMethod":
            return weights.gptq_of(method.quant_config)
        case "CompressedTensorsWNA16":
            bits = 32 // method.pack_factor
            return weights.compressed_integers(bits, method.group_size, method.symmetric, method.has_g_idx)
        case "CompressedTensorsW8A16Fp8" if method.strategy != "block":
            return weights.weight_only_fp8(None, layer.logical_widths if method.strategy == "tensor" else ())
        case "CompressedTensorsW4A16Mxfp4":
            return weights.mxfp4()
        case "CompressedTensorsW4A16Fp4":
            return weights.compressed_nvfp4(layer.logical_widths)
        case "ModelOptFp4LinearMethod" | "ModelOptNvFp4A16LinearMethod" if not hasattr(layer, "pre_quant_scale"):
            return weights.modelopt_nvfp4(layer.logical_widths)
    return None


def processed_linear(layer: Any) -> InPlace:
    """For a weight that is read as SGLang's processing leaves it, which some models' own code relies on."""
    name, method = _method_of(layer)
    if name in _PLAIN:
        return InPlace()
    if name not in _FP8:
        raise weights.not_covered(name)
    form = weights.fp8(layer, "", getattr(method, "weight_block_size", None))
    rows = form.tensors(layer)[0].shape[0]
    return _ByColumn(*form) if form.scaling == "row" and layer.weight_scale.shape == (1, rows) else form


def experts(layer: Any) -> list[Form]:
    """Of gate_up and down, as they are loaded. SGLang's processing would reorder them for its kernels."""
    name, method = _method_of(layer)
    if getattr(layer.quant_method, "load_up_proj_weight_first", False):
        raise Left("SGLang loads its up projection ahead of its gate")
    if name == "UnquantizedFusedMoEMethod":
        return [InPlace(f"{prefix}weight") for prefix in _PREFIXES]
    if name in _FP8_EXPERTS:
        block = getattr(method, "weight_block_size", None)
        return [_with_row_scales(layer, weights.fp8(layer, prefix, block)) for prefix in _PREFIXES]
    return [_coded_experts(name, method, widths).with_prefix(prefix) for prefix, widths in _widths(layer).items()]


def _widths(layer: Any) -> dict[str, list[int]]:
    """Of the projections that each of the two weights holds."""
    gate_up = [layer.intermediate_size_per_partition] * (1 + layer.moe_runner_config.is_gated)
    return dict(zip(_PREFIXES, (gate_up, [layer.hidden_size]), strict=True))


def _coded_experts(name: str, method: Any, widths: list[int]) -> Coded:
    match name:
        case "AWQMoEMethod":
            return weights.awq(method.quant_config.group_size)
        case "GPTQMarlinMoEMethod":
            return weights.gptq_of(method.quant_config)
        case "CompressedTensorsWNA16MoE" | "CompressedTensorsWNA16TritonMoE":
            if method.actorder == "group":
                raise Left("its experts are in act-order")
            form = weights.compressed_integers(method.num_bits, method.group_size, method.sym, False)
            return form._replace(is_transposed=True)
        case "Mxfp4MoEMethod":
            return weights.mxfp4("weight")
        case "CompressedTensorsW4A16Mxfp4MoE":
            return weights.mxfp4()
        case "CompressedTensorsW4A16Nvfp4MoE":
            return weights.compressed_nvfp4(widths)
        case "ModelOptNvFp4FusedMoEMethod":
            return weights.modelopt_nvfp4(widths)
    raise weights.not_covered(name)


def _with_row_scales(layer: Any, form: InPlace) -> InPlace:
    """Scales of whole projections get a copy by rows. Their own tensor stays, for the next update to write."""
    if getattr(layer, str(form.scale)).dim() == 3:
        return form
    widen_scales(layer, form.name)
    return form._replace(scale=form.name + ROW_SCALE)


def widen_scales(layer: Any, weight: str) -> None:
    scales = by_row(getattr(layer, f"{weight}_scale").data, _widths(layer)[weight.removesuffix("weight")])[..., None]
    if hasattr(layer, name := weight + ROW_SCALE):
        getattr(layer, name).copy_(scales)  # in place, since graphs hold its address
    else:
        layer.register_buffer(name, scales, persistent=False)  # SGLang keeps buffers while it sleeps


def is_mxfp4(form: Form) -> bool:
    return isinstance(form, Coded) and form.config == weights.mxfp4().config
