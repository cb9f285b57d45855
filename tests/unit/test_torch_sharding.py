"""Converted layers under tensor parallelism and FSDP2, on two ranks that each have a fake GPU."""

import copy
import os
import subprocess
import sys

import pytest

from tests.torch_models import calls

torch = pytest.importorskip("torch")
from jitgemm.integrations.torch import convert  # noqa: E402
from tests.unit.test_torch_convert import Heads  # noqa: E402


@pytest.mark.skipif("STORE" in os.environ, reason="this is a rank")
def test_two_ranks_agree_with_the_stock_model(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::test_as_a_rank"]
    environment = os.environ | {"STORE": str(tmp_path / "store"), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen(command, env=environment | {"RANK": str(rank)}) for rank in range(2)]
    try:
        assert [each.wait(120) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()


def check(model, stock, x, shapes):
    outcomes = []
    for each in (model, stock):
        with calls() as seen:
            result = each(x)
            x.grad = None
            result.square().sum().backward()
        assert [shape for _, shape, _ in seen[:2]] == (shapes if each is model else [])
        grads = [p.grad.full_tensor() if each is model else p.grad for p in each.parameters() if p.grad is not None]
        outcomes.append([result + 0, x.grad, *grads])
    torch.testing.assert_close(*outcomes)


@pytest.mark.skipif("STORE" not in os.environ, reason="test_two_ranks_agree_with_the_stock_model runs it")
def test_as_a_rank(cuda, monkeypatch):
    from torch import distributed, nn
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, parallel

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))  # which a broadcast asks
    distributed.init_process_group("gloo", f"file://{os.environ['STORE']}", rank=int(os.environ["RANK"]), world_size=2)
    mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
    x = torch.randn(2, 3, 32, dtype=torch.float64, requires_grad=True)

    stock = nn.Sequential(nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, 16)).double()
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    check(parallel.parallelize_module(convert(copy.deepcopy(stock)), mesh, plan), stock, x, [(24, 32), (16, 24)])

    stock.zero_grad()
    by_rows = parallel.PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(0))
    model = distributed.tensor.distribute_module(convert(copy.deepcopy(stock)), mesh)
    model.register_forward_hook(lambda module, inputs, output: output.full_tensor())
    check(parallel.parallelize_module(model, mesh, by_rows), stock, x, [(48, 32), (16, 48)])

    stock = Heads().double().eval()
    model = convert(copy.deepcopy(stock))
    for each in (model.a, model):
        fully_shard(each, mesh=mesh)
    check(model, stock, x, [(32, 32), (32, 32)])
    distributed.destroy_process_group()
