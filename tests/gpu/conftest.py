import importlib.util

import pytest

import jitgemm
from jitgemm import process
from jitgemm.gpu import driver
from tests.gpu.blackwell import stand_in_for_wgmma


def reason_to_skip():
    try:
        device = driver.device(0)
    except jitgemm.DriverError:
        return "needs an NVIDIA GPU, and there is none"
    if device.target.arch not in ("sm_90a", "sm_100a"):
        return f"needs a Hopper or B200-class GPU, and this is a {device.name}"
    if not importlib.util.find_spec("torch"):
        return "needs torch, for the reference results"
    return None


@pytest.fixture(scope="session", autouse=True)
def torch():
    if reason := reason_to_skip():
        pytest.skip(reason)
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch, for the reference results")
    torch.set_num_threads(1)  # or each of pytest's workers starts a thread for every core
    # Freeing an earlier test's graph or CuPy memory inside a capture would spoil it.
    importlib.import_module("torch.compiler.config").force_cudagraph_gc = True
    return torch


@pytest.fixture(autouse=True)
def _on_blackwell(torch, request, monkeypatch):
    if driver.device(0).target.arch == "sm_100a":
        if request.node.get_closest_marker("hopper"):
            pytest.skip("tests what only the wgmma kernels do")
        stand_in_for_wgmma(monkeypatch)


@pytest.fixture(autouse=True)
def _thawed():
    """These tests share one process's kernels, so a freeze would outlast the test that asked for it."""
    yield
    process.current.overrides.pop("JITGEMM_ON_MISS", None)
