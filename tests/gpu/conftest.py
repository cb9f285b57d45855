import importlib.util

import pytest

import jitgemm
from jitgemm.runtime import driver


def reason_to_skip():
    try:
        device = driver.device(0)
    except jitgemm.DriverError:
        return "needs an NVIDIA GPU, and there is none"
    if device.target.arch != "sm_90a":
        return f"needs a Hopper GPU, and this is a {device.name}"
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
    return torch
