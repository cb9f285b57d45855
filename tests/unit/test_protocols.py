"""The barrier protocols, with the counts that the templates get. The Hopper kernels are known to work."""

from copy import deepcopy

import pytest

from jitgemm import Config, Problem
from tests.configs import SPREAD, constants_of, kernel_for
from tests.unit.protocol import Violation
from tests.unit.protocol.blackwell import Blackwell
from tests.unit.protocol.hopper import Hopper

SEEDS = 40
HOPPER_SEEDS = 6  # its clusters take longer, and a GPU tests them too
GELU = Problem(512, 512, 512, activation="gelu")


def hopper(stages=2, problem=None, **fields):
    config = Config(
        **{"kernel": "wgmma", "tile": (128, 128, 128), "split_k": 1, "swap_ab": False} | fields, stages=stages
    )
    return Hopper, constants_of(kernel_for(problem or Problem(512, 512, 512), config=config))


def blackwell(ctas, stages=2, **fields):
    config = Config(kernel="tcgen05", tile=(128, 128, 64), cluster=(ctas, 1), stages=stages, swap_ab=False)
    return Blackwell, constants_of(kernel_for(Problem(512, 512, 512, **fields), "b200", config=config))


KERNELS = {
    "alone": lambda: blackwell(1),
    "pair": lambda: blackwell(2),
    "pair-five-stages": lambda: blackwell(2, 5),
    "masked": lambda: blackwell(1, 3, grouping="k"),
    "masked-pair": lambda: blackwell(2, grouping="k"),
    "hopper": lambda: hopper(cluster=(1, 1)),
    "hopper-row": lambda: hopper(cluster=(1, 2)),
    "hopper-grid": lambda: hopper(3, cluster=(2, 2)),
    "hopper-scales": lambda: hopper(problem=Problem(512, 512, 512, "e4m3", scaling="block"), cluster=(2, 1)),
    "hopper-staggered": lambda: hopper(4, GELU, cluster=(1, 2), tile=(128, 256, 64)),
    "hopper-three-staggered": lambda: hopper(3, GELU, cluster=(1, 1), tile=(192, 128, 64), warp_tile=(64, 128, 64)),
    "hopper-split": lambda: hopper(cluster=(1, 1), tile=(32, 128, 64), split_k=3, swap_ab=True),
    "hopper-split-multicast": lambda: hopper(cluster=(2, 1), split_k=2),
}


def run(model, constants, seeds=SEEDS):
    for seed in range(seeds):
        model(constants, seed).run()


@pytest.mark.parametrize("scale", [1, pytest.param(10, marks=pytest.mark.lengthy)])
@pytest.mark.parametrize("name", KERNELS)
def test_no_interleaving_goes_wrong(name, scale):
    model, constants = KERNELS[name]()
    run(model, constants, scale * (SEEDS if model is Blackwell else HOPPER_SEEDS))


@pytest.mark.parametrize("config", SPREAD.values(), ids=SPREAD)
def test_nor_in_the_configs_that_have_run_on_hopper(config):
    run(Hopper, constants_of(kernel_for(Problem(512, 512, 512), config=config)), seeds=1)


@pytest.mark.parametrize("change", [-1, 1])
@pytest.mark.parametrize(
    ("name", "count"),
    [
        *(("masked-pair", count) for count in ("full", "empty", "summed", "drained", "landed", "stage_bytes")),
        *(("alone", count) for count in ("full", "empty", "summed", "drained", "stage_bytes")),
        *((name, count) for name in ("hopper-grid", "hopper-scales") for count in ("full_arrivals", "empty_arrivals")),
        *(("hopper-split", count) for count in ("inbox_arrivals", "inbox_slot_bytes")),
    ],
)
def test_a_count_that_is_off_by_one_is_caught(name, count, change):
    model, constants = deepcopy(KERNELS[name]())
    (constants if count in constants else constants["arrivals"])[count] += change
    with pytest.raises(Violation):
        run(model, constants)


def test_a_pair_that_does_not_wait_for_its_last_commits_is_caught():
    class Hasty(Blackwell):
        def flush(self, ring, uses):
            yield

    with pytest.raises(Violation, match="has exited"):
        run(Hasty, KERNELS["pair"]()[1])


def test_a_multicasting_cta_that_leaves_early_is_caught():
    with pytest.raises(Violation, match="has exited"):
        run(Hopper, KERNELS["hopper-row"]()[1] | {"multicast": False})


def test_freeing_the_inbox_after_the_last_tile_is_caught():
    class Tidy(Hopper):
        def has_a_tile_after(self, number):
            return True

    with pytest.raises(Violation, match="has exited"):
        run(Tidy, KERNELS["hopper-split"]()[1])


@pytest.mark.parametrize(
    ("k", "dynamic", "fields", "overwrites", "lead"),
    [
        (512, "m", {}, True, 3),
        (512, "m", {"activation": "relu"}, True, 0),
        (0, "m", {}, False, 3),
        (512, "mk", {}, False, 3),
        (512, "m", {"grouping": "offsets"}, False, 3),
        (512, "m", {"grouping": "k"}, False, 0),
    ],
    ids=str,
)
def test_what_a_tile_without_steps_or_with_a_meeting_forgoes(k, dynamic, fields, overwrites, lead):
    config = Config(kernel="wgmma", tile=(128, 256, 64), split_k=1, swap_ab=False, stages=4)
    problem = Problem(512, 512, k, **{"activation": "silu"} | fields)
    constants = constants_of(kernel_for(problem, config=config, dynamic=dynamic))
    assert (constants["overwrites"], constants["lead"]) == (overwrites, lead)


def test_a_lead_longer_than_the_ring_is_caught():
    model, constants = KERNELS["hopper-staggered"]()
    assert constants["lead"] == 3
    with pytest.raises(Violation):
        run(model, constants | {"lead": constants["stages"] + 1})


def test_staggering_a_short_tile_is_caught():
    class Eager(Hopper):
        def __init__(self, constants, seed):
            super().__init__(constants | {"lead": 1}, seed)
            self.tiles = [self._tile(self.machine.random) for _ in range(3)]
            for tile in self.tiles:
                tile.steps = 2

        def is_long_enough_to_stagger(self, uses):
            return True

    with pytest.raises(Violation, match="stagger barrier"):
        run(Eager, KERNELS["hopper-staggered"]()[1])


def test_trimming_in_a_grid_of_ctas_is_caught():
    model, constants = deepcopy(KERNELS["hopper-grid"]())
    constants["operands"]["a"]["trimmed"] = constants["operands"]["b"]["trimmed"] = True
    with pytest.raises(Violation):
        run(model, constants, seeds=400)


def test_an_accumulator_that_is_freed_before_it_is_read_is_caught():
    class Early(Blackwell):
        def write(self, cta):
            for number in range(len(self.tiles)):
                turn, index = divmod(number, 2)
                yield cta.summed[index].ended(turn)
                self.leader.drained[index].arrive(turn, 32)
                yield from cta.accumulators[index].read(["sums"], number)

    with pytest.raises(Violation, match=r"accumulator .* reused while live"):
        run(Early, KERNELS["pair"]()[1])
