"""What an expert layer's kernels do with its routes, in NumPy."""

import types

import numpy as np

from jitgemm.testing.experts import local_experts
from tests.unit.fake_kernel import DTYPES, strided


def with_routes(emulate):
    """`emulate`, for a layer's kernels too."""

    def run(kernel, maps, fields):
        if not kernel.routing:
            return emulate(kernel, maps, fields)
        routes = Routes(fields)
        if kernel.routing != "routes":
            return multiply(emulate, kernel, maps, fields, routes)
        if kernel.combines:
            return combine(kernel, fields, routes)
        routes.sort()
        return kernel.quantizes and emulate(kernel, maps, fields)

    return run


def matrix(fields, name, shape, dtype, axes="mn", strides_of=None):
    strides = [getattr(fields, f"{strides_of or name}_stride_{axis}") * DTYPES[dtype].itemsize for axis in axes]
    return strided(getattr(fields, name), shape, strides, dtype)


class Routes:
    def __init__(self, fields):
        self.fields, count, routes = fields, fields.group_count, fields.routes
        shape, wide = (routes // fields.top_k, fields.top_k), {False: "int32", True: "int64"}
        ids = matrix(fields, "expert_ids", shape, wide[fields.wide_ids], "mk", "ids").ravel()
        dtype = "fp32" if fields.wide_weights else "bf16" if fields.bf16_weights else "fp16"
        self.weights = matrix(fields, "expert_weights", shape, dtype, "mk", "weights").astype(float).ravel()
        mapping, dtype = None, wide[fields.wide_map]
        if fields.expert_map:
            step = fields.map_stride * DTYPES[dtype].itemsize
            mapping = strided(fields.expert_map, (fields.global_experts,), (step,), dtype)
        self.experts = local_experts(ids, count, mapping)
        table = strided(fields.groups, (2 * count + (2 + fields.weighted_input) * routes,), (4,), "int32")
        parts = np.split(table, np.cumsum([count, count, routes, routes]))
        self.run_ends, self.run_experts, self.route_rows, self.row_tokens, row_weights = parts
        self.row_weights = row_weights.view(np.float32)

    def sort(self):
        order = np.argsort(self.experts, kind="stable")[(self.experts < 0).sum() :]
        experts, counts = np.unique(self.experts[order], return_counts=True)
        self.run_ends[:], self.run_experts[:], self.route_rows[:] = len(order), 0, -1
        self.run_ends[: len(experts)], self.run_experts[: len(experts)] = counts.cumsum(), experts
        self.row_tokens[: len(order)], self.route_rows[order] = order // self.fields.top_k, range(len(order))
        if self.fields.weighted_input:
            self.row_weights[: len(order)] = self.weights[order]

    def runs(self):
        if not self.fields.sorted:
            return [(int(each), slice(row, row + 1)) for row, each in enumerate(self.experts) if each >= 0]
        ends = self.run_ends[: self.fields.runs].tolist()
        return list(zip(self.run_experts.tolist(), map(slice, [0, *ends], ends), strict=False))

    def tokens(self):
        """Of each row. One that no run has may name any."""
        routes, top_k = self.fields.routes, self.fields.top_k
        return self.row_tokens % (routes // top_k) if self.fields.sorted else np.arange(routes) // top_k


def multiply(emulate, kernel, maps, fields, routes):
    changes = {"pieces": [(expert, rows, slice(None)) for expert, rows in routes.runs()]}
    if kernel.routing == "gate_up":
        tokens, count, k = routes.tokens(), fields.routes // fields.top_k, fields.dynamic_k
        changes["gathered"] = matrix(fields, "a", (count, k), kernel.dtype, "mk")[tokens].astype(float)
        if kernel.weighs_rows:
            changes["gathered"] *= routes.row_weights[:, None]
        if kernel.scaling:
            blocks = -(-k // 128) if kernel.scaling == "block" else 1
            scales = np.ascontiguousarray(matrix(fields, "scale_a", (count, blocks), "fp32", "mk")[tokens])
            changes |= {"scale_a": scales.ctypes.data, "scale_a_stride_m": blocks, "scale_a_stride_k": 1}
    emulate(kernel, maps, types.SimpleNamespace(**vars(fields) | changes))


def combine(kernel, fields, routes):
    shape = (fields.dynamic_m, fields.dynamic_k)
    rows = routes.route_rows if fields.sorted else np.where(routes.experts < 0, -1, np.arange(fields.routes))
    terms = matrix(fields, "a", (fields.routes, shape[1]), kernel.dtype, "mk")[rows].astype(float)
    terms = np.where(rows[:, None] < 0, 0, terms * (1 if fields.weighted_input else routes.weights[:, None]))
    sums = terms.reshape(shape[0], fields.top_k, -1).sum(1)
    matrix(fields, "out", shape, kernel.dtype)[...] = sums + (
        matrix(fields, "c", shape, kernel.dtype) if fields.c else 0
    )
