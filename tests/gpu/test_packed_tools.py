import pytest

import jitgemm
from jitgemm import Config, Problem
from jitgemm.planning import packed_set
from jitgemm.tuning import contest
from tests.conftest import forget


@pytest.fixture(autouse=True)
def _small_field(cache_dir, monkeypatch):
    monkeypatch.setattr(contest, "FIRST_FIELD", 2)


def test_right_kernels_pass_the_tuners_check():
    problems = [
        Problem(16, 512, 1000, "fp16", b_format="int4", act_order_k=1024),
        Problem(64, 256, 512, batch=5, grouping="offsets", b_format="lossless"),
    ]
    report = jitgemm.tune(problems, store=False)
    assert (report.failures, len(report.results)) == ((), 2)


def test_unpacking_first_races_the_kernels_that_decode(monkeypatch):
    monkeypatch.setattr(packed_set, "_UNPACKING_LAUNCH_US", -1e6)
    report = jitgemm.tune(Problem(1024, 512, 512, b_format="nvfp4", out_dtype="fp32"), store=False)
    assert (report.failures, [result.untuned_config for result in report.results]) == ((), [Config()])


def test_a_warmed_and_frozen_process_packs_and_multiplies(torch):
    assert not jitgemm.warm("16x256x512", b_format="int4", sm_count=100).failed
    forget()
    jitgemm.freeze()
    packed = jitgemm.pack(torch.randn(256, 512, device="cuda").bfloat16(), "int4")
    x = torch.eye(16, 512, device="cuda").bfloat16()
    assert torch.equal(jitgemm.linear(x, packed, sm_count=100), packed.unpack()[:, :16].T.bfloat16())
