"""`convert` on torch's own modules: what it takes, and that what ran before runs after."""

import copy
import itertools
import pickle

import pytest

import jitgemm
from tests.torch_models import calls, distance

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import jitgemm.integrations.torch as ours  # noqa: E402
from jitgemm.integrations.torch import convert, coverage  # noqa: E402


def pair(stock, device, dtype=torch.float16, **options):
    stock = stock.to(device, dtype)
    return convert(copy.deepcopy(stock), **{"warm": False} | options), stock


def normal(device, *shape, dtype=torch.float16):
    return torch.randn(shape, device=device, dtype=dtype)


class Transposing(nn.Linear):
    def forward(self, x):
        y = x @ self.weight.T
        return y if self.bias is None else y + self.bias


class Labelled(nn.Linear):
    label = "only this is new"


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Switched(nn.Linear):
    is_off = False

    def forward(self, x):
        return 0 * x if self.is_off else super().forward(x)


class Cut(nn.Linear):
    def forward(self, x):
        return functional.linear(x, self.weight, self.bias)[..., :24]


class Tempered(nn.Linear):
    t = 1

    def forward(self, x):
        return super().forward(x) / self.t


@pytest.mark.parametrize("kind", [Transposing, Labelled, Doubling, Switched, Cut, Tempered])
def test_a_subclass_is_taken_only_if_it_computes_the_same(device, kind):
    (model, stock), x = pair(kind(32, 32).eval(), device), normal(device, 3, 32)
    model.t = stock.t = 2
    taken = kind in (Transposing, Labelled)
    with calls() as seen:
        assert distance(model(x), stock(x)) < 0.002
    assert isinstance(model, kind)
    assert len(seen) == coverage(model).share == taken


def test_a_new_kind_of_layer_is_left_where_torch_is_faster_unless_a_cap_is_asked_for():
    for layer in (Labelled(32, 32), Labelled(30, 32, dtype=torch.float16)):
        assert "torch is faster" in coverage(convert(layer, warm=False)).rows[0].note
        assert coverage(convert(layer, warm=False, sm_count=8)).share == 1


def test_coverage_is_a_table_and_convert_warns_beyond_a_tenth(caplog):
    model = nn.ModuleDict(
        {"table": nn.Embedding(99, 8), "a": nn.Linear(8, 92), "b": Doubling(8, 8), "c": nn.Linear(8, 25)}
    )
    model["norm"] = nn.LayerNorm((4, 8))
    assert coverage(model).share == 0
    assert coverage(convert(copy.deepcopy(model), warm=False)).share == 0.936
    assert not caplog.text
    table = coverage(convert(model, skip="c", warm=False))
    assert str(table).splitlines() == [
        "Share  Parameters  Layers  Class     First  Outcome",
        "73.6%         736       1  Linear    a      taken",
        "20.0%         200       1  Linear    c      left: it is skipped",
        " 6.4%          64       1  Doubling  b      left: it is a Doubling, which may compute something else",
        "jitgemm takes 73.6% of the parameters that the model multiplies by.",
    ]
    assert str(table) in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pack": "int3"}, "pack must be one of"),
        ({"pack": "lossless"}, "needs a model in bf16, not torch.float16"),
        ({"pack": "int4", "group_size": 7}, "multiple of 16"),
        ({"group_size": 32}, "pass pack too"),
        ({"fuse": "no"}, "fuse must be"),
    ],
)
def test_a_bad_option_changes_nothing(options, message):
    model = nn.Linear(128, 32, dtype=torch.float16)
    with pytest.raises(jitgemm.Error, match=message):
        convert(model, warm=False, **options)
    assert type(model) is nn.Linear


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(("inputs", "gemms"), [("self", 2), ("cross", 3), ("apart", 4), ("narrow", 4)])
def test_multihead_attention(device, batch_first, inputs, gemms):
    width = 16 if inputs == "narrow" else 32
    stock = nn.MultiheadAttention(32, 4, batch_first=batch_first, kdim=width, vdim=width)
    nn.init.normal_(stock.in_proj_bias), nn.init.normal_(stock.out_proj.bias)
    model, stock = pair(stock, device, warm=True, max_tokens=15, sm_count=64)
    shape = (3, 5) if batch_first else (5, 3)
    query = normal(device, *shape, 32)
    key = query if inputs == "self" else normal(device, *shape, width)
    value = normal(device, *shape, width) if inputs == "apart" else key
    causal, padding = torch.ones(5, 5, device=device).triu(1).bool(), torch.eye(3, 5, device=device).flip(1).bool()
    masks = [{}, {"key_padding_mask": padding}, {"attn_mask": normal(device, 12, 5, 5)}]
    masks += [{"attn_mask": causal, "is_causal": True}, {"attn_mask": causal, "key_padding_mask": padding}]
    weights = [{}, {"need_weights": False}, {"average_attn_weights": False}]
    jitgemm.freeze()
    for first, second in itertools.product(masks, weights):
        with calls() as seen:
            results = [each(query, key, value, **first, **second) for each in (model, stock)]
        torch.testing.assert_close(*results, rtol=0.01, atol=0.01)
        assert len(seen) == gemms
    with pytest.raises(RuntimeError, match="shape of the 2D attn_mask"):
        model(query, key, value, attn_mask=causal[:1])
    jitgemm.freeze("compile")
    grads = [
        torch.autograd.grad(y.sum(), list(each.parameters()))
        for each, (y, _) in zip((model, stock), results, strict=True)
    ]
    torch.testing.assert_close(*grads, rtol=0.02, atol=0.05)
    assert coverage(model).share == 1


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("pack", [None, "int8"])
@pytest.mark.parametrize("hooked", [False, True])
@torch.no_grad()
def test_a_transformer_encoder_with_a_padding_mask(device, pack, hooked):
    layer = nn.TransformerEncoderLayer(128, 4, 128, batch_first=True)
    if hooked:  # which keeps torch from its fused layer, but not from nesting the input
        layer.linear1.register_forward_hook(lambda *_: None)
    model, stock = pair(nn.TransformerEncoder(layer, 1).eval(), device, pack=pack)
    x, padding = normal(device, 2, 5, 128), torch.arange(5, device=device) >= torch.tensor([[3], [5]], device=device)
    assert distance(*(each(x, src_key_padding_mask=padding) for each in (model, stock))) < 0.01


def test_jagged_and_sparse_inputs_and_torch_func(device):
    model, stock = pair(nn.Linear(32, 16).eval(), device, torch.float32)
    x = normal(device, 5, 32, dtype=torch.float32)
    jagged = torch.nested.nested_tensor([x[:2], x[2:]], layout=torch.jagged)
    for run in (
        lambda layer: layer(jagged).values(),
        lambda layer: torch.func.jvp(layer, (x,), (x,)),
        lambda layer: torch.func.grad(lambda x: layer(x).square().sum())(x),
        lambda layer: torch.func.functional_call(layer, {"weight": x[:1].expand(16, 32)}, x),
        lambda layer: torch.fx.symbolic_trace(nn.Sequential(layer))(x),
        lambda layer: torch.export.export(layer, (x,)).module()(x),
        lambda layer: layer(x.to_sparse()),
    ):
        torch.testing.assert_close(run(model), run(stock))


def test_a_converted_model_still_runs_on_the_cpu():
    (model, stock), x = pair(nn.Linear(32, 16).eval(), "cpu", torch.float32), torch.randn(3, 32)
    assert torch.equal(model(x), stock(x))


@pytest.mark.parametrize("size", [1, 3])
def test_a_convolution_is_taken_for_inference_in_channels_last(device, size):
    stock = nn.Conv2d(16, 32, size, padding=size // 2)
    assert "not channels_last" in coverage(pair(stock, device)[0]).rows[0].note
    model, stock = pair(stock.to(memory_format=torch.channels_last), device, warm=True, max_tokens=1, sm_count=64)
    x = normal(device, 2, 16, 9, 7)
    jitgemm.freeze()
    for layout, grad in itertools.product((torch.channels_last, torch.contiguous_format), (False, True)):
        with calls() as seen, torch.set_grad_enabled(grad):
            results = [each(x.to(memory_format=layout)) for each in (model, stock)]
        torch.testing.assert_close(*results, rtol=0.01, atol=0.01, check_stride=True)
        assert len(seen) == (layout == torch.channels_last and not grad)


@pytest.mark.parametrize(("channels", "size"), [(1, 1), (1, 3), (8, 1), (8, 3)])
@torch.no_grad()
def test_a_convolutions_result_has_torchs_layout(device, channels, size):
    for before, after, of_x in itertools.product((torch.channels_last, torch.contiguous_format), repeat=3):
        x = normal(device, 2, channels, 6, 6).to(memory_format=of_x)
        layers = pair(nn.Conv2d(channels, 8, size).to(memory_format=before), device)
        results = (each.to(memory_format=after)(x) for each in layers)
        torch.testing.assert_close(*results, rtol=0.01, atol=0.01, check_stride=True)


def test_flops_of_the_other_operators():
    def counted(function, *shapes, **keywords):
        with FlopCounterMode(display=False) as counter:
            function(*(torch.empty(shape, device="meta") for shape in shapes), **keywords)
        return counter.get_total_flops()

    for shapes in (((2, 1, 3, 8), (5, 8, 4)), ((3, 8), (8, 4))):
        assert counted(ours.gemm, *shapes, activation="swiglu") == counted(torch.matmul, *shapes) > 0
    images = (2, 8, 9, 9), (4, 8, 3, 3)
    assert counted(ours.conv2d, *images, stride=2) == counted(functional.conv2d, *images, stride=2)
    offsets = torch.empty(5, dtype=torch.int32, device="meta")
    assert counted(ours.grouped_gemm, (3, 8), (5, 8, 4), offsets=offsets) == 2 * 3 * 8 * 4
    assert counted(ours.grouped_gemm, (3, 8), (8, 4), offsets=offsets, axis="k") == 2 * 3 * 8 * 4


WRITES = [
    lambda weight: weight.mul_(2),
    lambda weight: weight.data[3:5].zero_(),
    lambda weight: weight.T[7].fill_(1),
    lambda weight: weight.chunk(2)[1].neg_(),
    lambda weight: weight.view(-1).__setitem__(5, 3.0),
    lambda weight: torch._foreach_add_([weight[:2], weight[2:4]], 1.0),
    lambda weight: torch.add(weight, weight, out=weight),
    lambda weight: setattr(weight, "data", weight + 1),
    lambda weight: weight.clone().zero_(),
    lambda weight: weight.float().zero_(),
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_packed_weight_is_read_and_written_like_a_plain_one(device, mode):
    model, stock = pair(nn.Linear(128, 32), device, torch.bfloat16, pack="lossless")
    x, address = normal(device, 3, 128, dtype=torch.bfloat16), model.weight.source.packed.storage.data_ptr()
    for write in WRITES:
        with mode():
            write(model.weight), write(stock.weight)
            assert torch.equal(model.weight, stock.weight)
            assert distance(model(x), functional.linear(x, model.weight, model.bias)) < 0.01
    assert model.weight.source.packed.storage.data_ptr() == address
    with pytest.raises(jitgemm.UnsupportedError, match="keeps its shape"):
        model.weight.data = stock.weight[:3]


def test_assigning_to_a_packed_weights_data_changes_no_other_tensor(device):
    def swapped(first, second):
        backup, row, alias = first.weight.data, first.weight.data[3], second.weight.detach()
        first.weight.data = torch.zeros_like(backup)
        yield from (first.weight, backup, row)
        backup.mul_(2)
        first.weight.data, alias.data = backup, 4 * alias
        yield from (first.weight, row, second.weight, alias)
        first.weight.data, second.weight.data = second.weight.data, first.weight.data
        yield from (first.weight, second.weight)

    layers = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128))
    model, stock = pair(layers, device, torch.bfloat16, pack="lossless")
    for found, expected in zip(swapped(*model), swapped(*stock), strict=True):
        assert torch.equal(found, expected)
    x = normal(device, 3, 128, dtype=torch.bfloat16)
    assert distance(model(x), stock(x)) < 0.02


def test_a_packed_model_is_loaded_and_moved_by_swapping_tensors(device, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    model, stock = pair(nn.Linear(128, 32), device, torch.bfloat16, pack="lossless")
    model.to(device).load_state_dict({name: 2 * each for name, each in stock.state_dict().items()})
    assert torch.equal(model.weight, 2 * stock.weight)
    source, backup = model.weight.source, model.weight.data
    model.weight.data = stock.weight
    assert model.weight.source is source
    assert torch.equal(backup, 2 * model.weight)


def test_accelerate_offloads_a_packed_model(device):
    accelerate = pytest.importorskip("accelerate")
    model, stock = pair(nn.Sequential(nn.Linear(128, 32)), device, torch.bfloat16, pack="lossless")
    x = normal(device, 3, 128, dtype=torch.bfloat16)
    assert distance(accelerate.cpu_offload(model, x.device)(x), stock(x)) < 0.01


def test_a_packed_weight_is_frozen_until_it_is_asked_for_a_gradient(device):
    model, stock = pair(nn.Linear(128, 32), device, torch.bfloat16, pack="lossless")
    assert not model.weight.requires_grad
    x = normal(device, 3, 128, dtype=torch.bfloat16)
    for each in (model, stock):
        each.requires_grad_()(x).sum().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), check_device=False)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.half().bfloat16()):
        assert "lossless" in coverage(twin).rows[0].note
        assert twin.weight.requires_grad


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(32, 32) for _ in range(3))
        self.act, self.gain = nn.SiLU(), 2.0


class Gate(Block):
    def forward(self, x):
        return self.c(self.b(x) * functional.silu(self.a(x)).clamp(max=0.25))


class ScaledGate(Block):
    def forward(self, x):
        return self.c(self.act(self.a(x)) * self.b(x) * self.gain)


class NormalisedGate(Block):
    def forward(self, x):
        return self.c(self.a(x).softmax(-1) * self.b(x))


class ResidualGate(Block):
    def forward(self, x):
        return x + self.c(self.act(self.a(x)) * self.b(x))


class Heads(Block):
    def forward(self, x):
        q, k = self.a(x), self.b(x)
        q = q.view(2, 3, 4, 8).transpose(1, 2)
        k = k.view(2, 3, 4, 8).transpose(1, 2)
        return q.mul_(2) @ k.mT


class FlatHeads(Block):
    def forward(self, x):
        return self.a(x).view(2, -1, 8).transpose(1, 2) @ self.b(x).view(2, -1, 8)


class WrittenBetween(Block):
    def forward(self, x):
        alias = x
        q = self.a(x).view(2, 3, 4, 8).transpose(1, 2)
        alias = alias.mul_(2)
        k = self.b(x).view(2, 3, 4, 8).transpose(1, 2)
        return q @ k.mT


@pytest.mark.parametrize("kind", [Gate, ScaledGate, NormalisedGate, ResidualGate, Heads, FlatHeads, WrittenBetween])
@torch.inference_mode()
def test_projections_are_fused_only_where_that_is_the_same_function(device, kind):
    (model, stock), x = pair(kind(), device), normal(device, 2, 3, 32)
    model.gain = stock.gain = 3.0
    with calls() as seen:
        assert distance(model(x.clone()), stock(x.clone())) < 0.003
    assert (seen[0][1] == (64, 32)) == (kind in (Gate, Heads))


class Normed(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.Identity()

    def forward(self, x):
        q = self.norm(self.a(x).view(2, 3, 4, 8)).transpose(1, 2)
        k = self.b(x).view(2, 3, 4, 8).transpose(1, 2)
        return q @ k.mT


@torch.no_grad()
def test_a_hook_may_write_the_input_between_projections(device):
    x, results = normal(device, 2, 3, 32), []
    for each in pair(Normed(), device):
        own = x.clone()
        each.norm.register_forward_hook(lambda *_, own=own: (own.neg_(), None)[1])
        results.append(each(own))
    assert distance(*results) < 0.003


@pytest.mark.parametrize("kind", [Gate, Heads])
def test_tracers_see_a_fused_modules_own_signature(device, kind):
    (model, stock), x = pair(kind().eval(), device), normal(device, 2, 3, 32)
    for traced in (torch.fx.symbolic_trace(model), torch.export.export(model, (x,), dynamic_shapes={"x": {}}).module()):
        assert distance(traced(x), stock(x)) < 0.003


def test_attention_whose_class_was_patched_is_left(device, monkeypatch):
    monkeypatch.setattr(nn.MultiheadAttention, "forward", lambda self, *inputs: inputs[0])
    assert coverage(pair(nn.MultiheadAttention(32, 4), device)[0]).share == 0


@torch.inference_mode()
def test_a_projection_that_is_called_by_itself_computes_its_own_result(device):
    (model, stock), x = pair(Heads(), device), normal(device, 2, 3, 32)
    model(x), model.a(x), x.mul_(2)
    assert distance(model.b(x), stock.b(x)) < 0.003


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_modules_of_other_kinds_are_passed_over(device):
    gate = Gate()
    gate._activation = "its own"
    others = [torch.jit.script(nn.Linear(8, 8)), nn.LazyLinear(8), nn.LSTM(8, 8), nn.Bilinear(8, 8, 8), gate]
    model = nn.ModuleList(others).to(device)
    model.append(Labelled(8, 8, device="meta", dtype=torch.float16))
    rows = coverage(convert(model, max_tokens=1, sm_count=64)).rows
    assert [(row.kind, row.note) for row in rows if row.taken] == [("Linear", "")]
    assert "it is not on a GPU" in {row.note for row in rows}
    assert (type(gate), gate._activation) == (Gate, "its own")
