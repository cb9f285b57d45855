"""What the server plugins do that needs no server. tests/servers has the rest."""

import subprocess
import sys
import types

import numpy as np
import pytest

import jitgemm
from jitgemm.integrations import plugins
from jitgemm.integrations.serving.hooks import Server
from jitgemm.spec.options import Options
from jitgemm.spec.target import parse_target
from jitgemm.workloads.served import Left, ServedLayer, served_problem

H100 = parse_target("h100")


def test_without_the_switch_the_entry_points_import_nothing():
    program = (
        "import sys; from jitgemm.integrations import plugins; plugins.vllm(); plugins.sglang(); print(*sys.modules)"
    )
    imported = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "jitgemm.integrations.plugins" in imported
    assert not {"torch", "numpy", "cuda", "jinja2", "jitgemm.gpu", "jitgemm.integrations.serving"} & set(imported)


def test_a_mistyped_switch_stops_either_server(monkeypatch):
    monkeypatch.setenv("JITGEMM_PLUGIN", "yes please")
    with pytest.raises(jitgemm.ArgumentError, match="JITGEMM_PLUGIN must be 0 or 1"):
        plugins.vllm()
    with pytest.raises(SystemExit, match="JITGEMM_PLUGIN must be 0 or 1"):
        plugins.sglang()


SUPPORTED = {"0.26": "older", "0.36": "newer"}


@pytest.mark.parametrize("version", ["0.26", "0.26.1", "0.26.0+cu129"])
def test_a_supported_release_is_found(version):
    assert Server("vLLM", version, SUPPORTED).release == "older"


@pytest.mark.parametrize("version", ["0.27.0", "0.260.0", "10.26.0", "dev"])
def test_any_other_is_refused_by_name(version):
    with pytest.raises(jitgemm.UnsupportedError, match=rf"supports vLLM 0.26 and 0.36, but this is '{version}'"):
        Server("vLLM", version, SUPPORTED)


def test_a_hook_that_cannot_be_imported_is_refused_with_the_cause(tmp_path, monkeypatch):
    (tmp_path / "broken_server.py").write_text("import absent_kernels")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(jitgemm.UnsupportedError, match="No module named 'absent_kernels'"):
        Server("vLLM", "0.26.0", SUPPORTED).find("broken_server:load")


def test_hooks_reach_copies_that_were_imported_by_name_and_come_all_or_none(monkeypatch):
    home, user = (types.ModuleType(name) for name in ("server", "server.user"))
    home.load = user.load = lambda x: x + 1
    for module in (home, user):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    server, hooks = Server("vLLM", "0.26.0", SUPPORTED), {"server:load": lambda stock, x: 10 * stock(x)}
    with pytest.raises(jitgemm.UnsupportedError, match=r"supports vLLM 0\.26 and 0\.36.*lacks server:gone"):
        server.wrap(hooks | {"server:gone": print})
    assert user.load(1) == 2
    server.wrap(hooks)
    assert (home.load(1), user.load(1)) == (20, 20)


@pytest.mark.parametrize(
    ("layer", "target", "reason"),
    [
        (ServedLayer(512, 512, "bf16", {}), "a100", "this GPU is sm_80"),
        (ServedLayer(512, 512, "fp32", {}), "h100", "activations are fp32"),
        (ServedLayer(1, 512, "bf16", {}), "h100", "not multiples of 8"),
        (ServedLayer(512, 520, "bf16", {"b_dtype": "e4m3", "scaling": "row"}), "h100", "not multiples of 16"),
    ],
)
def test_what_is_not_known_to_be_faster_is_left(layer, target, reason):
    with pytest.raises(Left, match=reason):
        served_problem(layer, parse_target(target), Options())


def test_an_activation_that_would_misalign_the_result_stays_apart():
    fused, apart = (ServedLayer(n, 512, "bf16", {}, followed_by="swiglu") for n in (512, 520))
    assert [served_problem(each, H100, Options()).activation for each in (fused, apart)] == ["swiglu", None]


def test_only_bf16_weights_that_nothing_else_reads_are_packed(monkeypatch):
    monkeypatch.setenv("JITGEMM_PLUGIN_PACK", "lossless")
    layers = (ServedLayer(512, 512, dtype, {}, may) for dtype, may in (("bf16", True), ("bf16", False), ("fp16", True)))
    assert [served_problem(each, H100, Options()).b_format for each in layers] == ["lossless", None, None]


def test_in_a_step_a_kernel_that_fits_twice_takes_whole_sms_if_there_are_enough(gpu, monkeypatch):
    sizes, launch = [], gpu.cuLaunchKernelEx
    monkeypatch.setattr(gpu, "cuLaunchKernelEx", lambda *given: sizes.append(given[0].sharedMemBytes) or launch(*given))
    config = jitgemm.Config(tile=(8, 64, 64), stages=4, split_k=1, cluster=(1, 1))
    for n, in_step in ((64 * 132, False), (64 * 132, True), (64 * 133, True)):
        x, weight = (gpu.array(np.ones(shape, "f2")) for shape in ((1, 256), (n, 256)))
        jitgemm.linear(x, weight, config=config, in_step=in_step)
    assert [size > H100.smem_per_cta(2) for size in sizes] == [False, True, False]
