"""The weights that a built model multiplies by, as plain values."""

from typing import NamedTuple

from jitgemm.workloads.models.layers import Layer


class Weight(NamedTuple):
    """A whole weight. Its layer has the module's own name, such as q_proj."""

    path: str
    layer: Layer
    style: str | None = None  # in the model's plan for tensor parallelism
    head_dim: int | None = None  # of the attention that it belongs to
    is_in_tower: bool = False  # if it is outside the language model

    @property
    def parent(self) -> str:
        return self.path.rpartition(".")[0]
