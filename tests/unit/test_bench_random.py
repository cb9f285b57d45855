import json
from collections import Counter

import pytest

from jitgemm import Config
from jitgemm.bench import random_shapes, report
from jitgemm.bench.suites import Case, random_cases, suites
from jitgemm.cli import main
from tools import find_cliffs


def test_a_seed_fixes_the_shapes():
    assert suites()["random"] == random_cases(0) != random_cases(1)
    assert random_cases(0)[150][2:5] == (1514, 3840, 5120)  # or published figures could not be repeated


@pytest.mark.parametrize("seed", range(5))
def test_shapes_are_distinct_log_uniform_and_of_bounded_size(seed):
    cases = random_cases(seed)
    assert len({(case.m, case.n, case.k) for case in cases}) == 200
    octaves = Counter(case.m.bit_length() for case in cases)
    assert all(13 <= octaves[bits] <= 16 for bits in range(1, 15))
    assert max(case.m for case in cases) <= 16384
    assert max(case.flops for case in cases) < 2.2e12
    assert max(2 * (case.m * (case.n + case.k) + case.n * case.k) for case in cases) <= 1 << 30


def test_a_shard_divides_the_dimension_that_tensor_parallelism_does():
    shapes = {name: (n, k) for name, n, k in random_shapes.weights()}
    assert len(set(shapes.values())) == len(random_shapes.weights())
    assert shapes["gemma2-9b.down"] == (3584, 14336)
    assert shapes["gemma2-9b-tp2.down"] == (3584, 7168)
    assert shapes["gemma2-9b-tp4.gate_up"] == (7168, 3584)


@pytest.mark.parametrize("flags", [["--seed", "1"], ["--suite", "random", "--seed", "-1"]])
def test_a_seed_that_draws_nothing_is_refused(capsys, flags):
    assert main(["bench", *flags]) == 2
    assert "--seed" in capsys.readouterr().err


def test_the_report_gives_each_band_and_the_worst_shapes(tmp_path, capsys):
    def row(m, us, suite="random", **more):
        return report.row(Case(suite, "o", m, 64, 64, "bf16"), Config(), report.Times(1.0, {"cuBLAS": us}, {}, **more))

    rows = [row(1, 1.0), row(128, 4.0), row(129, 0.5, first_speedup=0.25), row(1500, 2.0), row(1501, 0.75)]
    rows += [row(5, 0.1, "decode"), report.row(Case("random", "o", 2, 64, 64), Config(), report.Times(1.0, {}, {}))]
    (path := tmp_path / "results.json").write_text(json.dumps({"gpu": "H100", "seed": 3, "shapes": rows}))
    found = report.load(path)
    means = {band: (each["shapes"], round(each["geomean"], 6)) for band, each in found["bands"].items()}
    assert (found["seed"], means) == (3, {"decode": (2, 2), "mid": (2, 1), "prefill": (1, 0.75)})
    assert [each["m"] for each in found["worst"]] == [129, 1501, 1, 1500, 128]
    assert main(["bench", "--load", str(path)]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["mid", "2", "1.000", "0.500", "2.000"] in lines
    assert ["o", "129x64x64", "0.500", "0.250", "cuBLAS"] in lines


def test_each_list_of_cliffs_has_a_weights_worst_m_once():
    first, second, third = random_shapes.weights()[:3]
    by_weight = [
        [find_cliffs.Estimate(first, m, 10, best, smooth) for m, best, smooth in ((1, 5, 9), (2, 6, 4), (3, 10, 8))],
        [find_cliffs.Estimate(second, 4, 10, 7, 3)],
        [find_cliffs.Estimate(third, 5, 10, 10, 10)],
    ]
    assert [[each.m for each in worst] for worst in find_cliffs.cliffs(by_weight, 2).values()] == [[1, 4], [4, 2]]


def test_a_kernel_set_is_estimated_against_all_configs():
    found = find_cliffs.estimates(random_shapes.Weight("", 32768, 4096), range(1, 16384, 97))
    assert 8192 - 97 < found[-1].m <= 8192
    assert all(each.best_us <= each.us * 1.0001 < 2 * each.best_us for each in found)
    assert all(0.5 < each.smooth_us / each.us < 1.3 for each in found)


def test_the_cliffs_end_with_a_command_that_bench_takes(no_gpu, capsys):
    find_cliffs.main(["--layer", "gpt2.up"])
    program, *arguments = capsys.readouterr().out.splitlines()[-1].split()
    assert (program, arguments[-1].endswith("x3072x768")) == ("jitgemm", True)
    assert main(arguments) == 1
    assert "no usable GPU" in capsys.readouterr().err
