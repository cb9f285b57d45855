"""`jitgemm.integrations.deep_gemm` against exact results, and against DeepGEMM itself where that is installed."""

import pytest

from tests.deep_gemm_calls import CALLS, SERVED


@pytest.fixture
def ours():
    from jitgemm.integrations import deep_gemm

    yield deep_gemm
    deep_gemm.set_num_sms(0)
    deep_gemm.set_mk_alignment_for_contiguous_layout(128)


@pytest.fixture
def theirs():
    return pytest.importorskip("deep_gemm")


@pytest.mark.parametrize("name", CALLS)
def test_results_are_exact(ours, name):
    found, expected = CALLS[name](ours, "cuda")
    assert found.equal(expected)


@pytest.mark.parametrize("name", [name for name in SERVED if "fp8" in name])
def test_an_odd_count_of_sms_and_another_alignment_change_nothing(ours, name):
    ours.set_num_sms(7)
    ours.set_mk_alignment_for_contiguous_layout(64)
    found, expected = SERVED[name](ours, "cuda", **({"alignment": 64} if "contiguous" in name else {}))
    assert found.equal(expected)


@pytest.mark.parametrize("name", SERVED)
def test_deep_gemm_gives_the_same_bits(ours, theirs, name):
    assert SERVED[name](ours, "cuda")[0].equal(SERVED[name](theirs, "cuda")[0])


def test_deep_gemm_has_the_same_sizes(ours, theirs):
    def answers(module):
        alignments = (
            module.get_mk_alignment_for_contiguous_layout(),
            module.get_theoretical_mk_alignment_for_contiguous_layout(),
        )
        return module.get_num_sms(), alignments, module.get_tma_aligned_size(77, 4), module.get_tma_aligned_size(77, 1)

    assert answers(ours) == answers(theirs)


def test_a_rows_bits_do_not_depend_on_m(torch):
    from jitgemm.integrations import deep_gemm

    a, b = torch.randn(2048, 4096, device="cuda").bfloat16(), torch.randn(4096, 1024, device="cuda").bfloat16()
    results = [torch.empty(m, 1024, device="cuda") for m in (1, 16, 200, 2048)]
    for d in results:
        deep_gemm.bf16_gemm_nn(a[: len(d)], b, d)
    assert all(torch.equal(d, results[-1][: len(d)]) for d in results)
