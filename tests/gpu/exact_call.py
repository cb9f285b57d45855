"""Exact checks of scaled and grouped calls, whose failures say which kernel ran and which elements are wrong."""

import functools

from jitgemm.api.grouped import grouped_call

import jitgemm
from jitgemm import Config
from jitgemm.spec.formats import scale_shapes
from jitgemm.testing.groups import groups_of
from tests.gpu.exact import GUARD, SENTINEL, dtype_of, embedded, integers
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
        self.sizes, self.grouping, self.alignment = (batch, m, n, k), grouping, alignment
        self.options = {"dynamic": "mnk", "scaling": scaling} | options
        stacked, cuts_k = grouping in ("offsets", "indices"), grouping == "k"
        self.groups = None if groups is None else torch.tensor(groups, dtype=torch.int32, device="cuda")

        def operand(shape, name, layout, is_cut, fill=None, values=None, pad=16):
            values = integers(1 if is_cut else batch, *shape, dtype="fp32") if values is None else values
            view, buffer = embedded(values.to(dtype_of(name)), layout, pad, fill)
            return view[0] if is_cut else view, buffer

        def spoilt(values, role, step=1):
            """`step` is how much of K one element covers."""
            owned = torch.zeros_like(values, dtype=torch.bool)
            for group, rows, depth in self.pieces():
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
                    values = spoilt(values, role, 128 if scaling == "block" else k)
                arrays[f"scale_{role}"], _ = operand(shape, "fp32", scale_layout, is_cut, values=values, pad=1)
        if c_dtype:
            arrays["c"], _ = operand((m, n), c_dtype, layouts[2], stacked)
        if bias_dtype:
            arrays["bias"] = integers(*[batch] * bool(grouping), n, dtype=bias_dtype)
        self.gated = options.get("activation") == "swiglu"
        shape = (m, n // (1 + self.gated))
        self.out, self.buffer = operand(shape, out_dtype, layouts[2], stacked, SENTINEL, pad=out_pad)
        self.buffer.fill_(SENTINEL)

    def pieces(self):
        batch, m, _, k = self.sizes
        if not self.grouping:
            return [(index, slice(0, m), slice(0, k)) for index in range(batch)]
        return groups_of(self.grouping, self.groups.tolist(), batch, m, k, self.alignment)

    def run(self):
        call = jitgemm.gemm
        if self.grouping:
            call = functools.partial(grouped_call, groups=self.groups, grouping=self.grouping, alignment=self.alignment)
        assert call(**self.arrays, out=self.out, **self.options) is self.out
        return self

    def expected(self):
        import torch

        batch, m, n, k = self.sizes
        arrays = {name: array.float().double() for name, array in self.arrays.items()}
        a, b = arrays["a"], arrays["b"]
        if self.options["scaling"] == "block":
            a = a * arrays["scale_a"].repeat_interleave(128, -1)[..., :k]
            b = b * arrays["scale_b"].repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :k, :n]
        elif self.options["scaling"]:
            a, b = a * arrays["scale_a"], b * arrays["scale_b"]
        a, b = a.expand(batch, m, k), b.expand(batch, k, n)
        result = torch.full(self.out.shape, SENTINEL, dtype=torch.float64, device="cuda")
        for group, rows, depth in self.pieces():
            sums = self.options.get("alpha", 1) * (a[group, rows, depth] @ b[group, depth])
            if "c" in arrays:
                sums += self.options.get("beta", 1) * arrays["c"].expand(batch, m, n)[group, rows]
            if "bias" in arrays:
                sums += arrays["bias"].expand(batch, n)[group]
            if self.gated:
                sums = torch.nn.functional.silu(sums[:, : n // 2]) * sums[:, n // 2 :]
            elif self.options.get("activation") == "relu":
                sums = sums.relu()
            (result if result.dim() == 2 else result[group])[rows] = sums
        return result.float().to(self.out.dtype)

    def verify(self):
        """Also clears `out` for another run."""
        import torch

        expected, found = self.expected(), self.out.clone()
        self.out.fill_(SENTINEL)
        stray = (self.buffer != SENTINEL).nonzero()
        wrong = found != expected
        if self.gated:  # its factors are exact, and silu is not
            wrong = ~torch.isclose(found.double(), expected.double(), torch.finfo(found.dtype).eps + 2e-5, 1e-20)
        faults = [_describe(wrong, found, expected)] if wrong.any() else []
        if len(stray):
            faults.append(f"{len(stray)} elements outside out were written, from offset {stray[0].item() - GUARD}")
        groups = (
            ""
            if self.groups is None
            else f"groups {self.groups.tolist()[:: self.alignment if self.grouping == 'indices' else 1][:80]}"
        )
        assert not faults, "\n".join([self.description, groups, *faults])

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


def _describe(wrong, found, expected):
    places = wrong.nonzero()
    axes = ("batch", "rows", "columns")[-wrong.dim() :]
    where = "; ".join(f"{axis} {_runs(along.unique().tolist())}" for axis, along in zip(axes, places.T, strict=True))
    some = [tuple(at) for at in places[:: -(-len(places) // 6)].tolist()]
    return (
        f"{len(places)} of {wrong.numel()} wrong ({int(found[wrong].isnan().sum())} NaN, "
        f"{int((found[wrong] == SENTINEL).sum())} unwritten, {int((expected[wrong] == SENTINEL).sum())} of no group) "
        f"in {where}\n" + ", ".join(f"{at} is {found[at].item()} not {expected[at].item()}" for at in some)
    )


def _runs(indices):
    present = set(indices)
    firsts, lasts = ([index for index in indices if index + step not in present] for step in (-1, 1))
    return ",".join([f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)][:12])
