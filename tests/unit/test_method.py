"""How a race's turns become times."""

from random import Random
from statistics import median

import pytest

from jitgemm.testing import timing


def spread(found, true):
    ratios = [found[name] / time for name, time in enumerate(true)]
    return max(ratios) / min(ratios) - 1


@pytest.mark.parametrize("seed", range(5))
def test_a_clock_that_steps_does_not_reorder_close_contenders(seed):
    random = Random(seed)
    true = [100 + 0.5 * place for place in range(24)]
    names = timing.turns(range(len(true)), rounds=4)
    clocks = [random.uniform(1, 1.15) for _ in names]
    times = [true[name] * clocks[at // 20] for at, name in enumerate(names)]
    plain = {name: median(time for each, time in zip(names, times, strict=True) if each == name) for name in names}
    assert spread(plain, true) > 0.01
    assert spread(timing.at_one_clock(names, times), true) < 0.004


def test_a_steady_clock_and_one_stray_turn_change_nothing():
    names = timing.turns("abc", rounds=6)
    times = [{"a": 10, "b": 11, "c": 30}[name] for name in names]
    times[7] *= 5
    assert timing.at_one_clock(names, times) == pytest.approx({"a": 10, "b": 11, "c": 30})


@pytest.mark.parametrize("names", ["", "a", "aaa"])
def test_a_race_without_rivals(names):
    assert timing.at_one_clock(names, [7.0] * len(names)) == dict.fromkeys(names, 7.0)


def test_a_turn_that_took_no_time():
    assert timing.at_one_clock("ab", [0.0, 1.0]) == pytest.approx({"a": 0, "b": 1}, abs=0.01)
