"""Finds the gated activations that can move into the GEMM before them, from what an MLP's `forward` really does."""

import operator
from typing import Any

import torch


class _Tracer(torch.fx.Tracer):  # type: ignore[misc]
    def is_leaf_module(self, module: Any, name: str) -> bool:
        return hasattr(module, "quant_method") or next(module.children(), None) is None


class _Caller(torch.nn.Module):  # type: ignore[misc]
    """Tracing the MLP itself would follow its class's `forward`, though the instance may have its own."""

    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.mlp = mlp

    def forward(self, x: Any) -> Any:
        return self.mlp(x)


def sole_consumer(mlp: Any, projection: str) -> str | None:
    """The name of the submodule that alone is given all of the projection's result, and is given nothing else."""
    try:
        graph = _Tracer(autowrap_modules=()).trace(_Caller(mlp))
    except Exception:  # any code may run here, and what cannot be traced cannot be shown to be safe
        return None
    graph.eliminate_dead_code(lambda node: node.target is not operator.getitem)  # such as the bias that is returned
    if not (node := _only_call(graph, f"mlp.{projection}")):
        return None
    users = list(node.users)
    if len(users) == 1 and users[0].target is operator.getitem and users[0].args[1] == 0:
        node = users[0]
        users = list(node.users)
    if len(users) != 1 or users[0].op != "call_module" or users[0].args != (node,) or users[0].kwargs:
        return None
    return str(users[0].target).removeprefix("mlp.") if _only_call(graph, users[0].target) else None


def _only_call(graph: Any, target: str) -> Any:
    calls = [node for node in graph.nodes if node.op == "call_module" and node.target == target]
    return calls[0] if len(calls) == 1 else None
