"""Predicts the time of a config that decodes a packed weight. It follows the rules that cost.py states."""

from typing import Any, NamedTuple

import numpy as np

from jitgemm.kernels.family import Features
from jitgemm.kernels.wgmma import cost
from jitgemm.kernels.wgmma.layout import Layout
from jitgemm.spec.packing import BLOCK_K
from jitgemm.spec.target import Target


def features(layout: Layout, target: Target) -> Features:
    f = cost.features(layout, target)
    f.stage_mb += layout.weight_bytes * 1e-6
    return f


def microseconds(f: Features, w: Any, sm_count: int) -> Any:
    return cost.microseconds(f, w, sm_count)
