import json
from dataclasses import FrozenInstanceError

import pytest

import jitgemm
from jitgemm import Config, Problem
from jitgemm.cli import main
from tests.conftest import forget

pytestmark = pytest.mark.usefixtures("fake_compiler")

SQUARE, DECODE = Problem(4096, 4096, 4096), Problem(16, 4096, 4096)
PAIRED = Config(kernel="wgmma", tile=(128, 256, 64), stages=4, cluster=(2, 1), split_k=1, swap_ab=False)
H100 = ["--target", "h100"]


def test_configs_are_distinct_legal_and_narrowed():
    wanted = Config(kernel="wgmma", split_k=2, swizzle=1)
    configs = jitgemm.configs(DECODE, target="h100", config=wanted)
    assert len(set(configs)) == len(configs) > 20
    assert {(config.split_k, config.swizzle) for config in configs} == {(2, 1)}
    assert configs[0].tile[0] == 16
    for config in configs[::10]:
        assert jitgemm.plan(DECODE, target="h100", config=config).config == config


def test_configs_fit_within_the_cap():
    configs = jitgemm.configs(DECODE, target="h100", config=Config(kernel="wgmma"), sm_count=1)
    assert {(config.cluster, config.split_k) for config in configs} == {((1, 1), 1)}
    with pytest.raises(jitgemm.ConfigError, match="clusters of 2 SMs"):
        jitgemm.configs(SQUARE, target="h100", config=PAIRED, sm_count=1)


def test_grid_waves_and_masks():
    found = jitgemm.explain(SQUARE, target="h100", config=PAIRED)
    assert (found.grid, found.block, found.cluster) == ((132, 1, 1), (384, 1, 1), (2, 1, 1))
    assert (found.waves, found.last_wave_fill) == (4, 58 / 66)  # 256 tiles on 66 clusters
    assert found.multicast_masks == ((0b01, 0b11), (0b10, 0b11))
    assert (found.ctas_per_sm, found.occupancy_limits, found.free_sms) == (1, ("shared memory",), 0)
    assert (found.bound, found.workspace_bytes, found.warnings) == ("arithmetic", 0, ())
    assert "rank 1 sends its slice of a to 0b10 and of b to 0b11" in str(found)
    with pytest.raises(FrozenInstanceError):
        found.waves = 1


def test_a_cap_leaves_sms_free():
    found = jitgemm.explain(SQUARE, target="h100", config=PAIRED, sm_count=101)
    assert (found.grid[0], found.free_sms, found.waves, found.last_wave_fill) == (100, 32, 6, 6 / 50)


@pytest.mark.parametrize("options", [{}, {"sm_count": 7}, {"batch_invariant": True}, {"dynamic": ""}])
@pytest.mark.parametrize("problem", [SQUARE, DECODE, Problem(8, 8, 0), Problem(77, 640, 64, batch=9)])
def test_explain_describes_the_launch_that_a_plan_makes(problem, options):
    found = jitgemm.explain(problem, target="h100", **options)
    assert found.config == jitgemm.plan(problem, target="h100", **options).config


def test_the_commands_give_json(capsys):
    flags = [*H100, "--json", "--shape", "4096x4096x4096", "--kernel", "wgmma", "--tile", "128x256x64"]
    assert main(["explain", *flags, "--cluster", "2x1", "--no-swap-ab"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert [facts[name] for name in ("grid", "block", "cluster")] == [[132, 1, 1], [384, 1, 1], [2, 1, 1]]
    assert (facts["smem_bytes"], facts["registers"], facts["config"]["stages"]) == (229_456, 1, 4)
    assert main(["configs", *flags]) == 0
    listed = [Config(**fields) for fields in json.loads(capsys.readouterr().out)]
    assert listed == jitgemm.configs(SQUARE, target="h100", config=Config(kernel="wgmma", tile=(128, 256, 64)))


@pytest.mark.parametrize("command", ["explain", "configs"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shape", "1-8x64x64"], "one --shape with one M"),
        (["--shape", "8x64x64", "--shape", "9x64x64"], "one --shape with one M"),
        (["--shape", "8x64x64", "--dtype", "int4"], "dtype is int4"),
        (["--shape", "8x64x64", "--sm-count", "0"], "sm_count must be at least 1"),
        (["--shape", "8x64x64", "--kernel", "wgmma", "--stages", "1"], "The nearest legal configs"),
    ],
)
def test_bad_flags_exit_2(capsys, command, flags, message):
    assert main([command, *H100, *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("call", [jitgemm.explain, jitgemm.configs])
def test_the_target_is_the_gpu_present_or_must_be_named(gpu, monkeypatch, call):
    assert call(DECODE) == call(DECODE, target="h100")
    with pytest.raises(jitgemm.ArgumentTypeError, match="problem must be"):
        call((8, 8, 8))
    monkeypatch.setattr(gpu, "cuInit", lambda flags: (gpu.CUresult.CUDA_ERROR_NO_DEVICE,))
    forget()
    with pytest.raises(jitgemm.ArgumentError, match='target="h100"'):
        call(DECODE)


def test_an_empty_problem_has_no_kernel():
    assert jitgemm.configs(Problem(0, 8, 8), target="h100") == []
    with pytest.raises(jitgemm.ArgumentError, match="launches no kernel"):
        jitgemm.explain(Problem(0, 8, 8), target="h100")


def test_sass_without_nvdisasm_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setattr("shutil.which", lambda *arguments, **options: None)
    assert main(["explain", *H100, "--shape", "8x64x64", "--show", "sass"]) == 1
    assert "pip install nvidia-cuda-nvdisasm" in capsys.readouterr().err


def test_a_grouped_problem_is_explained_for_the_rows_that_are_expected(fake_compiler):
    problem = Problem(4096, 4096, 2048, "e4m3", scaling="block", grouping="counts", batch=8)
    few, many = (jitgemm.explain(problem, target="h100", expected_m=m) for m in (4, 4096))
    assert (few.bound, many.bound) == ("memory", "arithmetic")
    assert few.config.tile[0] < many.config.tile[0]
    assert "8 groups by counts, each at most 4096x4096x2048 in e4m3 with block scales" in str(few)
