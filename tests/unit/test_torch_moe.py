"""The torch operators for expert layers: in fp64 with plain torch in place of the launches, and on the fake driver."""

import pytest

import jitgemm
from jitgemm.spec.epilogues import is_gated
from tests.experts import CLAMPED

torch = pytest.importorskip("torch")
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402

from jitgemm.integrations.torch import moe, packed  # noqa: E402
from tests.unit.test_torch_epilogues import finished, grouped  # noqa: E402
from tests.unit.test_torch_packed import pack, values  # noqa: E402

H, WIDTH, E, TOP_K = 8, 6, 4, 3
EXTRAS = ("gate_up_bias", "down_bias", "addend", "expert_map")


def plain_layer(x, gate_up, down, expert_ids, expert_weights, *, activation="swiglu", operands=None, **options):
    gate_up, down = (each if isinstance(each, torch.Tensor) else values(each) for each in (gate_up, down))
    options = {name: each for name, each in options.items() if each is not None}
    mapping = options["expert_map"].tolist() if "expert_map" in options else range(len(down))
    result, weighs_input = torch.zeros_like(x) + options.get("addend", 0), options.get("weighted_input")

    def own(name, expert):
        return options[name].expand(len(down), -1)[expert] if name in options else 0

    for chosen, expert in enumerate(mapping):
        if 0 <= expert < len(down):
            tokens, choices = (expert_ids == chosen).nonzero(as_tuple=True)
            weights = expert_weights[tokens, choices, None]
            sums = x[tokens] @ gate_up[expert].T * (weights if weighs_input else 1) + own("gate_up_bias", expert)
            mine = {
                name: each.expand(len(down), 1, -1)[expert] if getattr(each, "ndim", 0) == 3 else each
                for name, each in (operands or {}).items()
            }
            outputs = finished(sums, getattr(activation, "text", activation), mine) @ down[expert].T + own(
                "down_bias", expert
            )
            result = result.index_add(0, tokens, outputs * (1 if weighs_input else weights))
    return result


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch._dynamo.reset()


@pytest.fixture
def in_torch(monkeypatch):
    monkeypatch.setattr(jitgemm, "moe", torch.no_grad()(plain_layer))
    monkeypatch.setattr(jitgemm, "grouped_gemm", torch.no_grad()(grouped))
    monkeypatch.setattr(packed, "unpacked", lambda storage, packing, *_: storage.view(packing.shape).double())


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def layer(tokens=7, activation="swiglu", extras=(), dtype=torch.float64):
    """Some routes are absent, and their weights are NaN. So is the first token, which has no others."""
    n = WIDTH * (1 + is_gated(activation))
    shapes = {"x": (tokens, H), "gate_up": (E, n, H), "down": (E, H, WIDTH), "expert_weights": (tokens, TOP_K)}
    optional = {"gate_up_bias": (E, n), "down_bias": (E, H), "addend": (tokens, H)}
    shapes |= {name: shape for name, shape in optional.items() if name in extras}
    arrays = {name: leaf(*shape, dtype=dtype) for name, shape in shapes.items()}
    ids = arrays["expert_ids"] = torch.randint(-1, E + 2, (tokens, TOP_K))
    ids[:1], mapping = 2**32, list(range(E))
    if "expert_map" in extras:
        arrays["expert_map"] = torch.tensor(mapping := [3, -1, 0, E, 1], dtype=torch.int32)
    present = torch.tensor([chosen for chosen, expert in enumerate(mapping) if 0 <= expert < E])
    with torch.no_grad():
        arrays["expert_weights"][~torch.isin(ids, present)] = arrays["x"][:1] = torch.nan
    return arrays


def leaves_of(arrays):
    tensors = [*arrays.values(), *arrays.get("operands", {}).values()]
    return [each for each in tensors if getattr(each, "requires_grad", False)]


def assert_as_plain(function, arrays, **options):
    results, grad = (function(**arrays, **options), plain_layer(**arrays, **options)), torch.randn_like(arrays["x"])
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, leaves_of(arrays), grad)) for y in results))


@pytest.mark.parametrize("activation", [None, "relu", "silu", "swiglu", "geglu_tanh"])
@pytest.mark.parametrize("extras", [(), EXTRAS], ids=["bare", "extras"])
@pytest.mark.parametrize("weighted_input", [False, True])
def test_gradients_are_those_of_a_plain_layer(in_torch, activation, extras, weighted_input):
    assert_as_plain(moe, layer(9, activation, extras), activation=activation, weighted_input=weighted_input)


@pytest.mark.parametrize("name", ["x", "gate_up", "down", "expert_weights", *EXTRAS[:3]])
def test_one_gradient_alone_with_biases_that_the_experts_share(in_torch, name):
    arrays = layer(extras=EXTRAS) | {"gate_up_bias": leaf(2 * WIDTH), "down_bias": leaf(H)}
    assert_as_plain(moe, {key: each.detach().requires_grad_(key == name) for key, each in arrays.items()})


@pytest.mark.parametrize("shape", [(), (WIDTH,), (1, 1, WIDTH), (E, 1, WIDTH), (E, 1, 1)], ids=str)
@pytest.mark.parametrize("weighted_input", [False, True])
def test_operands_get_gradients(in_torch, shape, weighted_input):
    arrays = layer(extras=EXTRAS) | {"operands": {"limit": 1.5, "gain": leaf(*shape)}}
    assert_as_plain(moe, arrays, activation=CLAMPED, weighted_input=weighted_input)


@pytest.mark.parametrize("weighted_input", [False, True])
def test_an_epilogue_that_is_nan_at_zero_leaks_nothing_from_absent_routes(in_torch, weighted_input):
    activation = jitgemm.epilogue(lambda y, gain: gain * y * jitgemm.math.log(y * y))
    arrays = layer(activation=activation) | {"operands": {"gain": leaf(WIDTH)}}
    assert_as_plain(moe, arrays, activation=activation, weighted_input=weighted_input)


def test_the_addend_may_change_before_the_backward_pass(in_torch):
    addend = leaf(7, H) * 1
    y = moe(**layer(), addend=addend)
    addend.zero_()
    y.sum().backward()


def packed_weights():
    return {"gate_up": pack(E, 2 * WIDTH, H), "down": pack(E, H, WIDTH)}


@pytest.mark.parametrize("weighted_input", [False, True])
def test_packed_weights(in_torch, weighted_input):
    assert_as_plain(moe, layer(extras=EXTRAS) | packed_weights(), weighted_input=weighted_input)


@pytest.mark.parametrize("kind", ["plain", "packed", "operands"])
def test_one_full_graph_with_one_operator_serves_every_t(in_torch, kind):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(moe, backend=counter, fullgraph=True, dynamic=True)
    changes = {"packed": packed_weights(), "operands": {"activation": CLAMPED, "operands": {"gain": leaf(E, 1, WIDTH)}}}
    for tokens in (7, 11, 40):
        assert_as_plain(compiled, layer(tokens, extras=EXTRAS) | changes.get(kind, {}))
    (graph,) = counter.graphs
    assert sum("jitgemm" in str(node.target) for node in graph.graph.nodes) == 1


def test_the_operator_keeps_torchs_rules(in_torch):
    arrays, operator = layer(extras=EXTRAS), torch.ops.jitgemm.moe.default
    arrays = {name: each.detach().nan_to_num().requires_grad_(each.requires_grad) for name, each in arrays.items()}
    arrays |= {"activation": "swiglu", "dynamic": "m"}
    defaults = {each.name: False if str(each.type) == "bool" else None for each in operator._schema.arguments}
    torch.library.opcheck(operator, tuple((defaults | arrays).values()))


def test_autocast_leaves_the_routers_weights_alone(monkeypatch):
    seen = {}
    monkeypatch.setattr(jitgemm, "moe", lambda x, gate_up, **rest: seen.update(x=x, gate_up=gate_up, **rest))
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: True)
    with torch.no_grad():
        moe(**layer(extras=EXTRAS, dtype=torch.float32))
    cast = {name for name, each in seen.items() if getattr(each, "dtype", None) == torch.get_autocast_dtype("cuda")}
    assert cast == {"x", "gate_up", "down", *EXTRAS[:3]}


def test_mistakes_are_explained():
    with pytest.raises(jitgemm.ArgumentTypeError, match="pack both"):
        moe(**layer() | {"down": pack(E, H, WIDTH)})
    for name in ("out", "stream", "config", "out_dtype", "constant_b"):
        with pytest.raises(jitgemm.ArgumentTypeError, match=name):
            moe(**layer(), **{name: None})


@pytest.mark.parametrize("tokens", [0, 1, 9])
def test_both_passes_on_the_fake_driver(cuda, tokens):
    arrays = layer(tokens, extras=EXTRAS, dtype=torch.float16)
    exact = {name: each.double() if each.is_floating_point() else each for name, each in arrays.items()}
    results = moe(**arrays), plain_layer(**exact)
    for found, expected in zip(*((y, *torch.autograd.grad(y.sum(), leaves_of(arrays))) for y in results), strict=True):
        assert (found - expected).double().norm() <= 0.01 * expected.double().norm()


def test_the_backward_pass_has_the_number_of_routes_as_an_argument(cuda, monkeypatch):
    seen, grouped_gemm = [], jitgemm.grouped_gemm

    def watched(a, b, **options):
        seen.append((options.get("axis", "m"), options["dynamic"], options["sm_count"]))
        return grouped_gemm(a, b, **options)

    monkeypatch.setattr(jitgemm, "grouped_gemm", watched)
    moe(**layer(extras=EXTRAS, dtype=torch.float16), sm_count=5).sum().backward()
    assert set(seen) == {("m", "m", 5), ("k", "k", 5)}


def test_fp8_runs_forwards_only(cuda):
    arrays = layer(dtype=torch.float16) | {f"{name}_scale": torch.ones(E, 1, 1) for name in ("gate_up", "down")}
    arrays |= {"x": leaf(7, 16, dtype=torch.float16), "scaling": "tensor"}
    arrays |= {name: torch.randn(E, n, 16).to(torch.float8_e4m3fn) for name, n in (("gate_up", 32), ("down", 16))}
    with torch.no_grad():
        expected = jitgemm.moe(**arrays)
        assert torch.compile(moe, backend="aot_eager", fullgraph=True)(**arrays).equal(expected)
    with pytest.raises(jitgemm.UnsupportedError, match=r"FP8 .* no backward pass"):
        moe(**arrays).sum().backward()


def test_an_eager_call_is_repeated_only_for_arrays_that_are_like_the_last(cuda, calls_to):
    def arrays():
        return {name: each.detach().nan_to_num() for name, each in layer(8, extras=EXTRAS, dtype=torch.float16).items()}

    def is_repeated(given):
        expected = plain_layer(
            **{name: each.double() if each.is_floating_point() else each for name, each in given.items()}
        )
        read.clear()
        assert (jitgemm.moe(**given) - expected).norm() <= 0.01 * expected.norm()
        return not read

    usual, read = arrays(), calls_to("tensor reading")
    assert [is_repeated(usual), is_repeated(arrays())] == [False, True]
    for name, each in usual.items():
        shifted = each.new_empty(each.numel() + 1)[1:].view_as(each).copy_(each)
        for unlike in (shifted, torch.stack([each, each], -1)[..., 0] if each.ndim == 1 else each.mT.contiguous().mT):
            is_repeated(usual)
            assert not is_repeated(usual | {name: unlike}), name
    usual["x"].requires_grad_()
    with torch.no_grad():
        is_repeated(usual)
        assert is_repeated(usual)
    with pytest.raises(jitgemm.ArgumentError, match="requires grad"):
        jitgemm.moe(**usual)
