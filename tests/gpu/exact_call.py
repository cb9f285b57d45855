"""Exact checks of scaled and grouped calls, whose failures say which kernel ran and which elements are wrong."""

import jitgemm
from jitgemm import Config, Problem
from jitgemm.dispatch.calls import execute
from jitgemm.dispatch.forms import GROUPED
from jitgemm.spec.formats import SCALE_BLOCK, scale_shapes
from jitgemm.testing.groups import groups_of
from tests.gpu.exact import SENTINEL, dtype_of, embedded, expected_of, faults_in, integers
from tests.gpu.neighbours import slow_copy

NAN = float("nan")


def wgmma(tile, warp_tile=None, *, swap_ab=False, cluster=(1, 1), split_k=1, **more):
    return Config(
        kernel="wgmma",
        tile=tile,
        warp_tile=warp_tile or tile,
        swap_ab=swap_ab,
        cluster=cluster,
        split_k=split_k,
        **more,
    )


class Call:
    """Operands of small integers, with scales that are powers of two. `junk` fills whatever no group owns."""

    def __init__(
        self,
        m,
        n,
        k,
        *,
        batch=1,
        dtype="e4m3",
        b_dtype=None,
        out_dtype="fp32",
        layouts=("row", "col", "row"),
        scaling=None,
        scale_layout="row",
        grouping=None,
        groups=None,
        alignment=1,
        c_dtype=None,
        bias_dtype=None,
        junk=NAN,
        out_pad=8,
        **options,
    ):
        import torch

        self.description = f"{batch} x {m}x{n}x{k} {dtype} {scaling=} {grouping=} {alignment=} {junk=} {options}"
        torch.manual_seed(m + n + k)
        fields = {"out_dtype": out_dtype, "scaling": scaling, "grouping": grouping}
        self.problem = Problem(m, n, k, dtype, batch=batch, activation=options.get("activation"), **fields)
        self.grouping, self.alignment = grouping, alignment
        self.options = {"dynamic": "mnk", "scaling": scaling} | options
        stacked, cuts_k = self.problem.stacked, grouping == "k"
        self.groups = None if groups is None else torch.tensor(groups, dtype=torch.int32, device="cuda")

        def operand(shape, name, layout, is_cut, fill=None, values=None, pad=16):
            values = integers(1 if is_cut else batch, *shape, dtype="fp32") if values is None else values
            view, buffer = embedded(values.to(dtype_of(name)), layout, pad, fill)
            return view[0] if is_cut else view, buffer

        def spoilt(values, role, step=1):
            """`step` is how much of K one element covers."""
            owned = torch.zeros_like(values, dtype=torch.bool)
            for group, rows, depth in groups_of(grouping, groups, batch, m, k, alignment):
                if depth.start < depth.stop:
                    blocks = slice(depth.start // step, -(-depth.stop // step))
                    owned[(group % len(values), *((rows, blocks) if role == "a" else (blocks,)))] = True
            return values.where(owned, junk) if junk is not None else values

        arrays = self.arrays = {}
        for role, shape, name, layout, is_cut in (
            ("a", (m, k), dtype, layouts[0], stacked or cuts_k),
            ("b", (k, n), b_dtype or dtype, layouts[1], cuts_k),
        ):
            count = 1 if is_cut else batch
            values = spoilt(integers(count, *shape, dtype="fp32"), role)
            arrays[role], _ = operand(shape, name, layout, is_cut, values=values)
            if scaling:
                shape = scale_shapes(scaling, (m,), n, k)[role == "b"]
                values = torch.tensor([0.5, 1, 2, 4], device="cuda")[torch.randint(4, (count, *shape), device="cuda")]
                if scaling == "block" or (scaling == "row" and k and not cuts_k):
                    values = spoilt(values, role, SCALE_BLOCK if scaling == "block" else k)
                arrays[f"scale_{role}"], _ = operand(shape, "fp32", scale_layout, is_cut, values=values, pad=1)
        if c_dtype:
            arrays["c"], _ = operand((m, n), c_dtype, layouts[2], stacked)
        if bias_dtype:
            arrays["bias"] = integers(*[batch] * bool(grouping), n, dtype=bias_dtype)
        shape = (m, self.problem.out_columns)
        self.out, self.buffer = operand(shape, out_dtype, layouts[2], stacked, SENTINEL, pad=out_pad)
        self.buffer.fill_(SENTINEL)

    def run(self):
        if self.grouping:  # only DeepGEMM's interface takes indices or an alignment, and it takes no epilogue
            keywords = {"groups": self.groups, "grouping": self.grouping, "alignment": self.alignment, **self.arrays}
            result = execute(GROUPED, keywords.pop("a"), keywords.pop("b"), self.out, keywords | self.options)
        else:
            result = jitgemm.gemm(**self.arrays, out=self.out, **self.options)
        assert result is self.out
        return self

    def expected(self):
        """For an epilogue that is exact."""
        return self.out.new_tensor(self._bounds().low).view(self.out.shape)

    def verify(self):
        """Also clears `out` for another run."""
        faults = faults_in(self.out, self.buffer, self._bounds())
        groups = self._vector()[:: self.alignment if self.grouping == "indices" else 1][:80]
        assert not faults, "\n".join([self.description, f"{groups=}", *faults])

    def _vector(self):
        return [] if self.groups is None else self.groups.tolist()

    def _bounds(self):
        groups = {"groups": self._vector(), "alignment": self.alignment}
        return expected_of(self.problem, self.arrays, self.out, self.options, **groups)

    def verify_after_a_slow_producer(self, target, fresh):
        """A kernel that has let its successor start is still to copy `fresh` into `target`, which is contiguous."""
        import torch

        self.run().verify()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            stream.wait_stream(torch.cuda.default_stream())
            slow_copy(torch, target.view(-1).view(torch.int16), fresh)
            self.run()
            stream.synchronize()
        self.verify()


def check(m, n, k, **options):
    Call(m, n, k, **options).run().verify()
