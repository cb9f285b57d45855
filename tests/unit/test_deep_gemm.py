"""DeepGEMM's interface, on the fake driver."""

import importlib.util
import json

import pytest

import jitgemm
from tests.conftest import forget
from tests.deep_gemm_calls import CALLS, SERVED, K, N, operand

torch = pytest.importorskip("torch")
from jitgemm.integrations import deep_gemm  # noqa: E402

pytestmark = pytest.mark.usefixtures("host_tensors")


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("JITGEMM_RECORD", str(path := tmp_path / "calls.jsonl"))
    return lambda: [json.loads(line) for line in path.read_text().splitlines()]


def fp8_arguments(*groups):
    a, b = operand("cpu", True, *groups, 8, K)[0], operand("cpu", True, *groups, N, K, block_rows=128)[0]
    return a, b, torch.empty(*groups, 8, N, dtype=torch.bfloat16)


@pytest.mark.parametrize("name", CALLS)
def test_results_are_exact(name):
    found, expected = CALLS[name](deep_gemm, "cpu")
    assert found.equal(expected)


@pytest.mark.parametrize("by_sums", [False, True])
def test_groups_begin_at_the_alignment_that_was_set(by_sums):
    deep_gemm.set_mk_alignment_for_contiguous_layout(48)
    found, expected = CALLS["m_grouped_fp8_gemm_nt_contiguous"](deep_gemm, "cpu", by_sums=by_sums, alignment=48)
    assert found.equal(expected)
    assert deep_gemm.utils.layout.get_m_alignment_for_contiguous_layout() == 48


def test_any_count_of_sms_caps_the_calls_and_0_lifts_the_cap(recorded):
    deep_gemm.set_num_sms(7)
    deep_gemm.fp8_gemm_nt(*fp8_arguments())
    assert (deep_gemm.get_num_sms(), recorded()[0]["sm_count"]) == (7, 7)
    deep_gemm.set_num_sms(0)
    assert deep_gemm.get_num_sms() == 132
    for bad in (-1, 133):
        with pytest.raises(jitgemm.ArgumentError, match="num_sms"):
            deep_gemm.set_num_sms(bad)


def test_tc_util_reaches_the_launch_and_needs_no_kernel_of_its_own(gpu):
    arguments = fp8_arguments()
    deep_gemm.fp8_gemm_nt(*arguments)
    jitgemm.freeze()
    for percent, reported, passed in ((70, 70, 70), (100, 100, 0), (1, 1, 1), (0, 100, 0)):
        deep_gemm.set_tc_util(percent)
        deep_gemm.fp8_gemm_nt(*arguments)
        assert (deep_gemm.get_tc_util(), gpu.launches[-1].fields.max_utilization) == (reported, passed)
    with pytest.raises(jitgemm.ArgumentError, match="tc_util"):
        deep_gemm.set_tc_util(101)


def test_a_result_with_nowhere_to_go_is_refused():
    with pytest.raises(jitgemm.ArgumentTypeError, match="d must be"):
        deep_gemm.fp8_gemm_nt(*fp8_arguments()[:2], None)


def test_set_pdl_reaches_calls_that_have_already_run(gpu):
    arguments = fp8_arguments()
    for enabled in (True, False, True):
        deep_gemm.set_pdl(enabled)
        deep_gemm.fp8_gemm_nt(*arguments)
        assert (deep_gemm.get_pdl(), gpu.launches[-1].pdl) == (enabled, enabled)


def test_compiled_dims_are_those_that_are_not_dynamic(recorded):
    deep_gemm.fp8_gemm_nt(*fp8_arguments(), compiled_dims="n")
    assert recorded()[0]["dynamic"] == "mk"
    with pytest.raises(jitgemm.ArgumentError, match="compiled_dims"):
        deep_gemm.fp8_gemm_nt(*fp8_arguments(), compiled_dims="x")


def test_parameters_are_taken_with_gradients_enabled():
    a, d = torch.ones(8, 64, dtype=torch.bfloat16), torch.empty(8, 8)
    deep_gemm.bf16_gemm_nt(a, torch.nn.Parameter(a), d)
    assert (d == 64).all()
    assert torch.is_grad_enabled()


def test_a_recording_warms_the_same_calls(recorded, tmp_path):
    calls = [call for name, call in SERVED.items() if "fp8" in name]
    for call in calls:
        call(deep_gemm, "cpu")
    jitgemm.warm(tmp_path / "calls.jsonl")
    forget()
    jitgemm.freeze()
    deep_gemm.set_num_sms(99)
    for call in (*calls, CALLS["m_grouped_fp8_gemm_nt_masked expected_m"]):
        assert torch.equal(*call(deep_gemm, "cpu"))


def test_what_is_not_covered_says_so():
    (x, scales), b, d = fp8_arguments()
    masked = (*fp8_arguments(2), torch.tensor([1, 2], dtype=torch.int32), 1)
    for cause, call in (
        ("attention logits", lambda: deep_gemm.fp8_paged_mqa_logits()),
        ("FP4", lambda: deep_gemm.fp8_fp4_gemm_nt((x.view(torch.int8), scales), b, d)),
        ("UE8M0", lambda: deep_gemm.fp8_gemm_nt((x, scales.int()), b, d)),
        ("1 x 128", lambda: deep_gemm.fp8_gemm_nt((x, scales), b, d, recipe_a=(1, 32), recipe_b=(1, 32))),
        ("1 x 128", lambda: deep_gemm.fp8_gemm_nt((x, scales), b, d, recipe=(1, 1, 128))),
        ("overlap", lambda: deep_gemm.fp8_m_grouped_gemm_nt_masked(*masked, enable_overlap=True, max_block_n=256)),
        ("overlap", lambda: deep_gemm.fp8_m_grouped_gemm_nt_masked(*masked, signal=scales)),
    ):
        with pytest.raises(jitgemm.UnsupportedError, match=cause):
            call()
    with pytest.raises(jitgemm.ArgumentTypeError, match="pair"):
        deep_gemm.fp8_gemm_nt(x, b, d)
    assert not hasattr(deep_gemm, "no_such_function")


@pytest.mark.parametrize(("shape", "strides"), [((5, 3), (1, 8)), ((2, 5, 3), (24, 1, 8)), ((1, 4), (1, 4))])
def test_scales_become_column_major_and_are_copied_once(shape, strides):
    scales = torch.rand(shape)
    groups = shape[0] if len(shape) == 3 else None
    moved = deep_gemm.transform_sf_into_required_layout(scales, shape[-2], shape[-1] * 128, (1, 128, 128), groups, True)
    assert (moved.stride(), moved.equal(scales)) == (strides, True)
    assert deep_gemm.get_mn_major_tma_aligned_tensor(moved) is moved


def test_a_weights_scales_are_checked_and_left_as_they_are():
    scales, options = torch.rand(2, 3, 4), {"recipe": (1, 128, 128), "num_groups": 2, "is_sfa": False}
    assert deep_gemm.transform_sf_into_required_layout(sf=scales, mn=300, k=512, **options) is scales
    with pytest.raises(jitgemm.ArgumentError, match=r"\[2, 4, 4\]"):
        deep_gemm.transform_sf_into_required_layout(sf=scales, mn=400, k=512, **options)


def test_no_top_level_deep_gemm_appears():
    found = importlib.util.find_spec("deep_gemm")
    assert found is None or "jitgemm" not in found.origin.split("/")[-4:]


def test_what_servers_probe_for_is_absent_or_works():
    for name in ("fp8_mega_moe", "fp8_einsum", "fp8_fp4_mqa_logits", "tf32_hc_prenorm_gemm", "cublaslt_gemm_nt"):
        assert getattr(deep_gemm, name, None) is None
    before = deep_gemm.get_compile_mode()
    deep_gemm.set_compile_mode(1)
    assert deep_gemm.get_compile_mode() == 1
    deep_gemm.set_compile_mode(before)
    deep_gemm.set_ignore_compile_dims(True)
    deep_gemm.set_block_size_multiple_of((64, 16))
    assert deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout(expected_m=64, num_groups=8) == 128


def test_calls_are_batch_invariant_until_that_is_turned_off(recorded):
    assert deep_gemm.get_deterministic_algorithms() is True
    deep_gemm.fp8_gemm_nt(*fp8_arguments())
    deep_gemm.use_deterministic_algorithms(False)
    deep_gemm.fp8_gemm_nt(*fp8_arguments())
    assert [line.get("batch_invariant") for line in recorded()] == [True, None]
    assert deep_gemm.get_deterministic_algorithms() is False


def test_warming_a_model_covers_the_batch_invariant_calls():
    sizes = {"hidden_size": 2048, "intermediate_size": 256, "num_attention_heads": 16, "vocab_size": 64}
    jitgemm.warm({"model_type": "llama", **sizes})
    jitgemm.freeze()
    weight = torch.ones(256, 2048, dtype=torch.bfloat16)
    for m in (1, 40, 300):
        deep_gemm.bf16_gemm_nt(weight.new_ones(m, 2048), weight, d := weight.new_zeros(m, 256))
        assert (d == 2048).all()


def test_set_pdl_reaches_a_plan_that_has_run(gpu):
    plan, arrays = jitgemm.plan(jitgemm.Problem(8, 8, 8)), [torch.zeros(8, 8, dtype=torch.bfloat16) for _ in range(3)]
    for enabled in (True, False, True):
        deep_gemm.set_pdl(enabled)
        plan(arrays[0], arrays[1].T, arrays[2])
    assert [(each.pdl, each.fields.overlap_next) for each in gpu.launches] == [(x, x) for x in (True, False, True)]
