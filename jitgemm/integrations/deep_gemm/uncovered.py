"""The parts of DeepGEMM that have no counterpart here."""

from jitgemm.errors import UnsupportedError

_NAMES = {
    "attention logits": (
        "fp8_mqa_logits fp8_paged_mqa_logits fp8_fp4_mqa_logits fp8_fp4_paged_mqa_logits get_paged_mqa_logits_metadata"
    ),
    "fused mixture-of-experts kernels": (
        "fp8_mega_moe fp8_fp4_mega_moe bf16_mega_moe mega_moe_pre_dispatch get_symm_buffer_for_mega_moe "
        "transform_weights_for_mega_moe"
    ),
    "packed UE8M0 scales": (
        "get_mn_major_tma_aligned_packed_ue8m0_tensor get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor"
    ),
    "K-grouped calls in this form (jitgemm.grouped_gemm has axis='k')": (
        "k_grouped_fp8_gemm_nt_contiguous k_grouped_fp8_gemm_tn_contiguous k_grouped_bf16_gemm_tn_contiguous"
    ),
    "einsums and other fused GEMMs": "einsum fp8_einsum fp8_gemm_nt_skip_head_mid tf32_hc_prenorm_gemm",
    "FP8 operands that are not K-major": (
        "fp8_gemm_nn fp8_gemm_tn fp8_gemm_tt fp8_fp4_gemm_nn fp8_fp4_gemm_tn fp8_fp4_gemm_tt "
        "m_grouped_fp8_gemm_nn_contiguous m_grouped_fp8_fp4_gemm_nn_contiguous"
    ),
    "calls to cuBLASLt": "cublaslt_gemm_nt cublaslt_gemm_nn cublaslt_gemm_tn cublaslt_gemm_tt",
}
REASONS = {name: reason for reason, names in _NAMES.items() for name in names.split()}


class AbsentFunction(UnsupportedError, AttributeError):
    """Makes `hasattr` say no, and gives the reason to a program that did not ask first."""


def not_covered(what: str, cause: str, kind: type[UnsupportedError] = UnsupportedError) -> UnsupportedError:
    return kind(f"jitgemm does not cover {what} ({cause}); turn that feature off, or call DeepGEMM for it")
