"""A problem's packed weight, made by the real packer."""

import numpy as np

from jitgemm.arrays.array import Array
from jitgemm.arrays.host import copy_to_device
from jitgemm.arrays.library import library_of
from jitgemm.gpu import driver
from jitgemm.jit import modules
from jitgemm.packing.fields import tensor_of
from jitgemm.packing.weight import PackedWeight
from jitgemm.spec.problem import Problem
from jitgemm.workloads.packers import round_trip_builds


def packed_for(problem: Problem, values: Array) -> PackedWeight:
    """`values` are bf16, as [N, K] or [E, N, K]. An act-order weight's columns are shuffled among its padding.

    The device's context must be current. It may compile even after `freeze`.
    """
    assert problem.packing
    for build in round_trip_builds(problem, driver.device(values.device).target.arch):
        modules.module_of(build, values.device)
    packing = problem.packing._replace(shape=values.shape)
    weight = PackedWeight(packing, tensor_of("weight", values), library_of(values))
    if packing.act_order_k:
        order = np.random.default_rng(0).permutation(packing.act_order_k)
        order = np.where(order < problem.k, order, -1).astype(np.int32)
        copy_to_device(weight.storage.pointer + packing.order_offset, order)
    weight.update(values)
    return weight
