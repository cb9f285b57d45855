import pytest

import jitgemm
from jitgemm import Config, Problem

PROBLEM = Problem(512, 512, 512)
HEADING = "\nThe nearest legal configs:\n"


def refusal(fields, **options):
    with pytest.raises(jitgemm.ConfigError) as caught:
        jitgemm.plan(PROBLEM, target="h100", config=Config(kernel="wgmma", **fields), **options)
    lines = str(caught.value).partition(HEADING)[2].splitlines()
    return caught.value, [eval(line.strip()) for line in lines]  # they are meant to be pasted


@pytest.mark.parametrize(
    ("asked", "rule", "change"),
    [
        ({"tile": (128, 128, 32)}, "tile-depth", {"tile": (128, 128, 64)}),
        ({"tile": (128, 256, 64), "stages": 5}, "shared-memory", {"stages": 4}),
        ({"stages": 1}, "stages", {"stages": 2}),
        ({"cluster": (2, 2), "split_k": 3}, "cluster-size", {"split_k": 2}),
        (
            {"tile": (128, 72, 32), "warp_tile": (64, 72, 32)},
            "tile-depth",
            {"tile": (128, 72, 64), "warp_tile": (64, 72, 64)},
        ),
    ],
)
def test_the_smallest_change_comes_first(asked, rule, change):
    error, nearest = refusal(asked)
    assert error.rules == (rule,)
    assert nearest[0] == Config(kernel="wgmma", **asked | change)


@pytest.mark.parametrize(
    "asked",
    [
        {"tile": (48, 20, 32), "warp_tile": (48, 20, 32), "stages": 40, "cluster": (3, 3), "split_k": 5},
        {"tile": (4096, 1, 4096), "stages": 4096},
    ],
)
def test_a_config_that_is_wrong_everywhere_still_gets_three_legal_ones(asked):
    _, nearest = refusal(asked)
    assert len(set(nearest)) == 3
    for config in nearest:
        assert jitgemm.plan(PROBLEM, target="h100", config=config).config.tile == config.tile


def test_suggestions_stay_batch_invariant():
    _, nearest = refusal({"cluster": (4, 4)}, batch_invariant=True)
    assert [config.split_k for config in nearest] == [1, 1, 1]
