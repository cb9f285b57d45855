"""The tuner and its operands on packed weights, on a driver whose clock the tests set."""

from dataclasses import replace

import numpy as np
import pytest

import jitgemm
from jitgemm import Config, Problem
from jitgemm.gpu import driver
from jitgemm.planning import packed_set
from jitgemm.testing import timing
from jitgemm.testing.operands import RandomOperands
from jitgemm.testing.reference import Reference
from tests.conftest import forget
from tests.unit import fake_packing
from tests.unit.commands import report
from tests.unit.test_tune import gpu as racing_gpu  # noqa: F401
from tests.unit.test_tune import planned

DECODED = Problem(16, 128, 256, "fp16", b_format="int4")
UNPACKED = replace(DECODED, m=1024)


@pytest.fixture
def gpu(racing_gpu, monkeypatch):  # noqa: F811
    racing_gpu.packed = fake_packing.install(racing_gpu, monkeypatch.setattr)
    return racing_gpu


@pytest.fixture
def unpacks_first(gpu, monkeypatch):
    monkeypatch.setattr(packed_set, "_UNPACKING_LAUNCH_US", -1e6)
    assert jitgemm.explain(UNPACKED).unpacks_first


def favour(gpu, config, us):
    """Each launch of another kernel takes 10 us."""
    gpu.microseconds = lambda kernel: us if kernel.b_format and kernel.config == repr(config) else 10.0


@pytest.mark.parametrize(
    "problem",
    [
        DECODED,
        replace(DECODED, act_order_k=288),
        replace(DECODED, b_format="lossless", group_size=None, batch=5, grouping="offsets"),
    ],
    ids=["dense", "act-order", "experts"],
)
def test_the_fastest_decoding_config_wins_even_in_a_frozen_process(gpu, problem):
    favourite = next(config for config in jitgemm.configs(problem) if config != planned(problem))
    favour(gpu, favourite, 8.0)
    jitgemm.freeze()
    assert jitgemm.tune(problem).failures == ()
    forget()
    assert planned(problem) == favourite
    assert jitgemm.explain(problem).tuned


def test_a_kernel_that_decodes_wrongly_is_dropped(gpu):
    wrong = next(config for config in jitgemm.configs(DECODED) if config != planned(DECODED))
    gpu.is_idle = lambda kernel: kernel.config == repr(wrong)
    (failure,) = jitgemm.tune(DECODED).failures
    assert "its result is wrong" in failure


def test_unpacking_first_races_whole_and_the_later_result_holds(gpu, unpacks_first, caplog):
    favourite = jitgemm.configs(UNPACKED)[1]
    favour(gpu, favourite, 8.0)
    (result,) = jitgemm.tune(UNPACKED).results
    assert (result.config, result.untuned_config) == (favourite, Config())
    assert (result.us, result.untuned_us) == pytest.approx((8, 20))
    explained = jitgemm.explain(UNPACKED)
    assert (planned(UNPACKED), explained.tuned, explained.unpacks_first) == (favourite, True, False)
    assert "took 20.0 us: unpacking first, then " in str(explained)

    gpu.microseconds = lambda kernel: 30.0 if kernel.b_format and kernel.config != "Config()" else 10.0
    (result,) = jitgemm.tune(UNPACKED).results
    assert (result.config, result.us) == (Config(), pytest.approx(20))
    forget()
    assert jitgemm.explain(UNPACKED).unpacks_first
    assert [each["config"] for each in report("tune", "--list")] == [{}]
    assert not [record for record in caplog.records if record.levelname in ("WARNING", "ERROR")]


def test_a_weight_that_no_kernel_decodes_is_reported(gpu):
    gpu.capability = (7, 5)
    tuned = jitgemm.tune(DECODED)
    assert (tuned.results, tuned.skipped) == ((), 0)
    assert "no kernel decodes this weight" in tuned.failures[0]


def test_copies_are_counted_in_packed_bytes_and_each_holds_every_expert(gpu, monkeypatch):
    problem = replace(DECODED, batch=5)
    monkeypatch.setattr(timing, "_MOST_COPIES", 256)
    monkeypatch.setattr(timing, "_ROTATED_BYTES", 7 * problem.packing.nbytes)
    with driver.on_device(0):
        operands = RandomOperands(problem, 0, (5, 4, 4))
    starts = [[operands.address_of("b", copy) + i * problem.packing.nbytes // 5 for i in range(5)] for copy in range(7)]
    assert operands.copies == 7
    assert [[fake_packing.words(at, 1)[0] for at in copy] for copy in starts] == [[0, 1, 2, 0, 1]] * 7
    assert not np.array_equal(gpu.packed[0], gpu.packed[1])


def test_the_reference_lets_a_weight_be_rounded_once_or_not_at_all():
    problem = Problem(1, 1, 128, out_dtype="fp32", b_format="nvfp4")
    operands = {"a": np.ones((1, 128)), "b": np.full((128, 1), 1 + 2**-9)}
    expected = Reference(problem, operands).whole(np.zeros((1, 1)))
    wrong = [expected.wrong_in(np.array(found)).item() for found in (127.9, 128, 128.25, 128.35)]
    assert wrong == [True, False, False, True]
