import ctypes
import functools
import json
import sys
from types import SimpleNamespace

import pytest

from jitgemm import Config
from jitgemm.bench import random_shapes, report
from jitgemm.bench.suites import Case, suites
from jitgemm.cli import main
from jitgemm.gpu import driver
from jitgemm.spec.epilogues import EPILOGUES
from jitgemm.spec.fields import chosen_fields
from jitgemm.spec.options import Options
from jitgemm.spec.target import CARDS
from jitgemm.testing import timing
from jitgemm.testing.groups import groups_of
from jitgemm.workloads.convolutions import Convolution
from tools.measure_configs import WEIGHTS


@pytest.fixture
def saved(tmp_path):
    config = Config(kernel="wgmma", tile=(16, 64, 128))
    shape = {"suite": "decode", "name": "o", "n": 64, "k": 64, "dtype": "bf16", "config": chosen_fields(config)}
    rows = [shape | {"m": m, "jitgemm_us": us, "cublas_us": 8.0, "default_us": 2.0} for m, us in ((1, 2), (9, 16))]
    path = tmp_path / "results.json"
    path.write_text(json.dumps({"gpu": "H100", "shapes": rows}), encoding="utf-8-sig")
    return path


def test_saved_results_are_summed_up_and_drawn_with_no_gpu(saved, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    again, plot = tmp_path / "again.json", tmp_path / "speed.svg"
    assert main(["bench", "--load", str(saved), "--save", str(again), "--plot", str(plot)]) == 0
    assert "9x64x64" in capsys.readouterr().out
    summary = json.loads(again.read_text())["suites"]["decode"]
    assert summary == pytest.approx({"geomean": 2**0.5, "worst": 0.5, "best": 4, "over_default": 8**0.5})
    assert "1.41x" in plot.read_text()


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"gpu": 1, "shapes": []}', '{"gpu": 1, "shapes": [{"m": 1}]}'])
def test_another_file_is_refused_by_name(saved, capsys, text):
    saved.write_text(text)
    assert main(["bench", "--load", str(saved)]) == 2
    assert "results.json" in capsys.readouterr().err


@pytest.mark.parametrize(("flag", "name"), [("--plot", "speed.gif"), ("--save", "missing/results.json")])
def test_a_bad_destination_is_refused_before_the_race(tmp_path, capsys, flag, name):
    assert main(["bench", flag, str(tmp_path / name)]) == 2
    assert name[-4:] in capsys.readouterr().err


def test_the_cost_model_is_fitted_to_no_weight_that_it_is_judged_on():
    judged = {(case.n, case.k) for cases in suites().values() for case in cases}
    judged |= {(weight.n, weight.k) for weight in random_shapes.weights()}
    assert len(suites()["unseen"]) == 30
    assert not judged & set(WEIGHTS)


def small(suite, **changes):
    """Each kind of case in the suite, at a size for the fake driver."""
    return list({case.name: case._replace(m=21, n=136, k=256, **changes) for case in suites()[suite]}.values())


SMALL = [
    *(case for suite in ("fp8-block-decode", "fp8-tensor", "fp8-row") for case in small(suite)),
    *(case for suite in ("grouped-bf16", "grouped-fp8") for case in small(suite, groups=3)),
]
GATED = [name for name, epilogue in EPILOGUES.items() if epilogue.gated]
PLAIN = [
    *(case for suite in (*GATED, "int8", "tf32") for case in small(suite)),
    Case.of_convolution("custom", "3x3", Convolution((2, 9, 8, 8), (16, 3, 3, 8), 2, 1), "fp16"),
    Case.of_convolution("custom", "1x1", Convolution((2, 9, 8, 8), (16, 1, 1, 8)), "fp16"),
]


@pytest.fixture
def race_of(gpu, host_tensors, monkeypatch):
    from jitgemm.bench.race import Race

    def on_host(array):
        memory = (ctypes.c_int8 * array.shape[0]).from_address(array.pointer)
        return host_tensors.frombuffer(memory, dtype=host_tensors.int8)

    monkeypatch.setattr(host_tensors, "from_dlpack", on_host)
    monkeypatch.setattr(timing, "_MOST_COPIES", 2)
    gpu.cuMemcpyDtoDAsync = gpu.cuMemcpyHtoDAsync
    with driver.on_device(0):
        yield lambda case: Race(case, case.problem(), 0)


@pytest.mark.parametrize("case", [*SMALL, *PLAIN], ids=lambda case: f"{case.suite} {case.name}")
def test_a_case_passes_its_check_and_only_if_it_is_right(race_of, case):
    race = race_of(case)
    ours = race.ours(Options())
    assert race.fault_in(ours) is None
    assert "wrong" in race.fault_in(lambda x: ours(x) or x.out * 1.01)
    assert "wrong" in race.fault_in(lambda x: None)


def test_an_element_outside_the_sample_must_be_written(race_of):
    race = race_of(Case("custom", "", 4, 5000, 8))
    ours = race.ours(Options())

    def all_but_one(x):
        ours(x)
        x.out[1, 1] = float("nan")

    assert "some of it is NaN" in race.fault_in(all_but_one)


@pytest.mark.parametrize("activation", GATED)
def test_the_peers_activation_kernel_compiles(cache_dir, monkeypatch, activation):
    pytest.importorskip("torch")
    from jitgemm.bench import programs

    monkeypatch.setattr(driver, "target_named", lambda name: CARDS["h100"])
    assert programs._program("gate", activation).compile().registers <= 32


def test_a_peer_that_is_absent_or_wrong_is_missing(race_of, monkeypatch):
    from jitgemm.bench import peers

    monkeypatch.setitem(sys.modules, "deep_gemm", None)
    monkeypatch.setattr(peers, "_scaled_mm", lambda x: x.out.zero_())
    usable, missing = race_of(SMALL[0]).peers()
    assert (usable, missing["DeepGEMM"]) == ({}, "not installed")
    assert "its result is wrong" in missing["cuBLAS"]


@pytest.mark.parametrize("case", [case for case in SMALL if case.scaling == "block"], ids=lambda case: case.name)
def test_deep_gemm_is_called_as_its_interface_asks(race_of, monkeypatch, case):
    from jitgemm.bench import peers
    from jitgemm.integrations import deep_gemm

    monkeypatch.setattr(peers, "_deep_gemm_module", lambda: deep_gemm)
    assert "DeepGEMM" not in race_of(case).peers()[1]


def test_the_fastest_peer_counts_and_missing_ones_are_named(tmp_path, capsys):
    config, absent = Config(kernel="wgmma"), {"DeepGEMM": "not installed"}
    rows = [
        report.row(SMALL[0], config, report.Times(2.0, {"DeepGEMM": 3.0, "cuBLAS": 5.0}, {})),
        report.row(SMALL[-1], config, report.Times(2.0, {}, absent)),
    ]
    (path := tmp_path / "results.json").write_text(json.dumps({"gpu": "H100", "shapes": rows}))
    assert report.load(path)["suites"] == {
        "fp8-block-decode": {"geomean": pytest.approx(1.5), "worst": 1.5, "best": 1.5}
    }
    assert main(["bench", "--load", str(path)]) == 0
    assert "DeepGEMM is missing from 1 of the shapes: not installed" in capsys.readouterr().out


def test_groups_are_uneven_and_the_same_in_every_run():
    for case in (*suites()["grouped-bf16"], *suites()["grouped-fp8"]):
        problem = case.problem()
        parts = groups_of(case.grouping, case.vector, case.groups, problem.m, case.k, case.alignment)
        assert len(set(case.sizes)) > 2
        assert len(parts) == case.groups
        assert all(rows.start % case.alignment == 0 for _, rows, _ in parts)
        assert all(rows.stop - rows.start >= size for (_, rows, _), size in zip(parts, case.sizes, strict=True))
    assert suites()["grouped-bf16"][0].sizes[:4] == [11, 15, 14, 15]  # or published figures could not be repeated


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_the_peers_codes_stand_for_their_values(format):
    torch = pytest.importorskip("torch")
    from jitgemm.bench.quantised import quantised

    def nibbles(words):
        return (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1)

    weight = torch.randn(16, 256, generator=torch.Generator().manual_seed(0)).bfloat16() / 50
    held = quantised(weight, format)
    codes, scales = nibbles(held.words), held.scales.repeat_interleave(held.group_size, 1).float()
    if format == "int4":
        values = (codes - held.zeros.repeat_interleave(128, 1)) * scales
    else:
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        values = torch.cat([magnitudes, -magnitudes])[codes] * 2 ** (scales - 127)
    assert torch.equal(values.bfloat16(), held.values)
    assert (values - weight).norm() < 0.13 * weight.norm()


@pytest.fixture
def packed_bench(gpu, monkeypatch, tmp_path):
    """Runs the packed suites on one small weight, with torch in the place of every kernel, and set times."""
    torch = pytest.importorskip("torch")
    from jitgemm.bench import graphs, packed_peers, packed_race
    from jitgemm.cli import bench

    def multiply(form, x, copy, out, keywords):
        out.copy_(x.float() @ copy.unpack().T)

    def pack(weight, format):
        return SimpleNamespace(unpack=weight.float, nbytes=weight.nbytes // 4, format=format)

    def marlin(codes, sms):
        ways = [lambda x, out, copy: x @ copy.T] * 2
        return packed_peers.Contender(codes.values, codes.words.nbytes, codes.values.clone, lambda m: ways)

    def times_of(rotations, rounds):
        races.append({key: len(rotation.copies) for (key, _), rotation in rotations.items()})
        return {(key, way): {"cuBLAS": 12.0, "Marlin": 6.0}.get(key[0], 4.0) for key, way in rotations}

    def run(*flags):
        status = main(["bench", "--suite", "packed", "--save", str(path), *flags])
        return status, json.loads(path.read_text()), races

    races, path = [], tmp_path / "packed.json"
    shrunk = {name: [c._replace(n=128, k=256) for c in cases if c.k == 14336] for name, cases in suites().items()}
    monkeypatch.setattr(bench, "suites", shrunk.copy)
    monkeypatch.setattr(bench, "fetch_all", lambda builds: builds)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(packed_peers, "blas_backend", lambda backend: torch.no_grad())
    monkeypatch.setattr(packed_race, "PackedRace", functools.partial(packed_race.PackedRace, place="cpu"))
    monkeypatch.setattr(graphs, "times_of", times_of)
    monkeypatch.setattr(timing, "_ROTATED_BYTES", 3 * 128 * 256 * 2)
    monkeypatch.setattr(packed_race, "pack", pack)
    monkeypatch.setattr(packed_race, "execute", multiply)
    gpu.cuCtxSynchronize = lambda: (0,)
    monkeypatch.setitem(packed_peers.QUANTISED_PEERS, "Marlin", marlin)
    for package in ("vllm", "humming"):
        monkeypatch.setitem(sys.modules, package, None)
    return run


def test_packed_suites_share_a_race_and_are_summed_up_for_each_m(packed_bench, capsys):
    status, saved, races = packed_bench("--m", "16", "--m", "64")
    assert (status, [len(race) for race in races]) == (0, [10, 9])  # six formats, cuBLAS, two of Marlin, and mma
    assert {key[0] == "cuBLAS": copies for key, copies in races[0].items()} == {True: 3, False: 12}
    means = {(each["suite"], each["peer"], each["m"]): each["geomean"] for each in saved["by_m"]}
    assert means["packed-nvfp4", "cuBLAS", 64] == pytest.approx(3)
    assert means["int4-peers", "best", 16] == means["int4-mma", "Marlin", 16] == pytest.approx(1.5)
    assert ("int4-mma", "Marlin", 64) not in means
    assert "Humming is missing from 4 of the shapes: not installed" in capsys.readouterr().out


@pytest.mark.parametrize("spoil", [lambda out: out.mul_(1.03), lambda out: out[0, 5].fill_(float("nan"))])
def test_a_wrong_packed_result_fails_the_command_and_spares_the_other_formats(packed_bench, monkeypatch, spoil):
    from jitgemm.bench import packed_race

    right = packed_race.execute

    def wrong(form, x, copy, out, keywords):
        right(form, x, copy, out, keywords)
        if copy.format == "int8":
            spoil(out)

    monkeypatch.setattr(packed_race, "execute", wrong)
    status, saved, _ = packed_bench("--m", "1")
    assert status
    assert [failure.partition(",")[0] for failure in saved["failures"]] == [
        "packed-int8 1x128x256: its result is wrong"
    ]
    assert len(saved["shapes"]) == 8


def test_the_best_peer_is_chosen_for_each_weight():
    first, second = (case for case in suites()["int4-peers"][:10] if case.m == 1)
    rows = [
        report.row(first, Config(), report.Times(1.0, {"Marlin": 2.0, "Machete": 9.0}, {})),
        report.row(second, Config(), report.Times(1.0, {"Marlin": 32.0, "Humming": 8.0}, {"Machete": "refused"})),
    ]
    means = {each["peer"]: (round(each["geomean"], 6), each["shapes"]) for each in report.by_m(rows)}
    assert means == {"best": (4, 2), "Marlin": (8, 2), "Machete": (9, 1), "Humming": (8, 1)}


def test_filters_that_leave_no_shape_are_refused(capsys):
    assert main(["bench", "--suite", "packed", "--m", "2"]) == 2
    assert "leave none" in capsys.readouterr().err
