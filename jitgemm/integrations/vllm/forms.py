"""Reads from a layer's quantisation method how vLLM holds its weights."""

from typing import Any

from jitgemm.integrations.serving import weights
from jitgemm.integrations.serving.weights import Coded, Form, InPlace
from jitgemm.integrations.vllm.releases import Release
from jitgemm.workloads.served import Left

# By the exact name of the class, since a subclass may compute something else.
_PLAIN = ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod")
_FP8 = (
    *("Fp8LinearMethod", "CompressedTensorsW8A8Fp8", "ModelOptFp8LinearMethod", "ModelOptFp8PcPtLinearMethod"),
    *("Fp8PerTensorOnlineLinearMethod", "Fp8PerBlockOnlineLinearMethod", "Fp8PtpcOnlineLinearMethod"),
)
_FP8_EXPERTS = ("Fp8MoEMethod", "CompressedTensorsW8A8Fp8MoEMethod", "ModelOptFp8MoEMethod")


def _method_of(layer: Any) -> tuple[str, Any]:
    method = (
        layer.scheme if type(layer.quant_method).__name__ == "CompressedTensorsLinearMethod" else layer.quant_method
    )
    name = type(method).__name__
    if name == "ModelOptLinearMethod" and type(method.fmt).__name__ == "FormatScheme":  # one class for many schemes
        is_fp8 = type(method.wkey).__name__.startswith("KFp8") and method.akey
        is_fp4 = type(method.wkey).__name__ == "KNvfp4Static" and not hasattr(layer, "_retain_weight_for_gather")
        name = "ModelOptFp8LinearMethod" if is_fp8 else "ModelOptNvFp4LinearMethod" if is_fp4 else name
    return name, method


def coded_linear(layer: Any) -> Coded | None:
    """For a weight that is packed from the checkpoint's tensors, in place of vLLM's own processing."""
    name, method = _method_of(layer)
    match name:
        case "AutoAWQMarlinLinearMethod" | "AutoAWQLinearMethod":
            return weights.awq(method.quant_config.group_size)
        case "AutoGPTQLinearMethod":
            return weights.gptq_of(method.quant_config)
        case "CompressedTensorsWNA16":
            act_order = hasattr(layer, "weight_g_idx")
            return weights.compressed_integers(method.num_bits, method.group_size, method.symmetric, act_order)
        case "CompressedTensorsW8A16Fp8":
            widths = layer.logical_widths if method.strategy == "tensor" else ()
            return weights.weight_only_fp8(method.weight_block_size, widths)
        case "CompressedTensorsW4A4Mxfp4":
            return weights.mxfp4()
        case "CompressedTensorsW4A4Fp4":
            return weights.compressed_nvfp4(layer.logical_widths)
        case "ModelOptNvFp4LinearMethod" | "ModelOptNvFp4W4A16LinearMethod":
            return weights.modelopt_nvfp4(layer.logical_widths)
    return None


def processed_linear(layer: Any) -> InPlace:
    """For a weight that is read as vLLM's processing leaves it, which some models' own code relies on."""
    name, method = _method_of(layer)
    if name in _PLAIN:
        return InPlace()
    if name not in _FP8:
        raise weights.not_covered(name)
    return weights.fp8(
        layer, "", getattr(method, "weight_block_size", None) or getattr(layer, "weight_block_size", None)
    )


def experts(layer: Any, release: Release) -> list[Form]:
    """Of gate_up and down, as they are loaded. vLLM's processing would reorder them for its kernels."""
    name, method = _method_of(layer)
    if name == "UnquantizedFusedMoEMethod":
        return [InPlace("w13_weight"), InPlace("w2_weight")]
    if name in _FP8_EXPERTS:
        found = (weights.fp8(layer, prefix, getattr(method, "weight_block_size", None)) for prefix in ("w13_", "w2_"))
        return [form._replace(is_widened=getattr(layer, str(form.scale)).dim() < 3) for form in found]
    forms = [_coded_experts(name, method, release, widths) for widths in expert_widths(layer)]
    return [form.with_prefix(prefix) for form, prefix in zip(forms, ("w13_", "w2_"), strict=True)]


def expert_widths(layer: Any) -> tuple[list[int], list[int]]:
    """Of the projections that each of the two weights holds."""
    config = layer.moe_config
    return [config.intermediate_size_per_partition] * (1 + config.is_act_and_mul), [config.hidden_dim]


def _coded_experts(name: str, method: Any, release: Release, widths: list[int]) -> Coded:
    match name:
        case "AutoAWQMoEMethod":
            return weights.awq(method.quant_config.group_size)
        case "AutoGPTQMoEMethod":
            return weights.gptq_of(method.quant_config)
        case "CompressedTensorsWNA16MarlinMoEMethod" | "CompressedTensorsWNA16MoEMethod":
            scheme = method.weight_quant
            if scheme.actorder == "group":
                raise Left("its experts are in act-order")
            form = weights.compressed_integers(scheme.num_bits, scheme.group_size or -1, scheme.symmetric, False)
            return form._replace(is_transposed=release.transposes_integers)
        case "GptOssMxfp4MoEMethod" | "Mxfp4MoEMethod":
            return weights.mxfp4("weight")
        case "CompressedTensorsW4A4Mxfp4MoEMethod" | "PackedMxfp4MoEMethod":
            return weights.mxfp4()
        case "CompressedTensorsW4A4Nvfp4MoEMethod":
            return weights.compressed_nvfp4(widths)
        case "ModelOptNvFp4FusedMoE":
            return weights.modelopt_nvfp4(widths)
    raise weights.not_covered(name)
