"""Which of a checkpoint's layers are quantised, and by which scheme."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.packing.checkpoints import implied_method
from jitgemm.packing.checkpoints.config import Config
from jitgemm.workloads.models import schemes
from jitgemm.workloads.models.names import Names
from jitgemm.workloads.models.schemes import Scheme, Uncovered

FIELDS = ("quantization_config", "compression_config")

# The methods' names for the list of what they leave unquantised.
_IGNORED = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")

Stored = Scheme | Uncovered | None


class Rule(NamedTuple):
    names: Names | None  # None stands for every layer but the LM head
    stored: Stored


class Quantisation(NamedTuple):
    method: str = ""
    rules: Sequence[Rule] = ()  # the first that matches a module applies
    has_e8m0_scales: bool = False

    def of(self, paths: Iterable[str], is_head: bool = False) -> list[Stored]:
        """The distinct ways in which these modules are stored. None stands for unquantised."""

        def stored(path: str) -> Stored:
            matching = (rule for rule in self.rules if (not is_head if rule.names is None else path in rule.names))
            return next((rule.stored for rule in matching), None)

        return list(dict.fromkeys(map(stored, paths))) if self.rules else [None]


def quantisation_of(levels: Sequence[Mapping[str, Any]]) -> Quantisation:
    """`levels` are a config's top, and its text_config if it has one."""
    found = [Config(field, level[field]) for level in levels for field in FIELDS if level.get(field)]
    if not found:
        return Quantisation()
    config = found[0]
    method = str(config.get(("quant_method", "method"), implied_method(config) or "an unnamed method"))
    method = method.replace("compressed_tensors", "compressed-tensors")
    if config.get("quantization") is not None:  # as in hf_quant_config.json
        config = config.section("quantization")
    rules = [Rule(Names(key, config.values[key]), None) for key in _IGNORED if config.get(key)]
    if method == "fp8" and any(level.get("expert_dtype") == "fp4" for level in levels):  # DeepSeek-V4
        rules.append(Rule(Names("expert_dtype", "experts"), schemes.MXFP4))
    if method not in _RULES:
        return Quantisation(method, [*rules, Rule(None, Uncovered(f"jitgemm reads only {', '.join(_RULES)}"))])
    return Quantisation(method, [*rules, *_RULES[method](config)], config.get("scale_fmt") == "ue8m0")


def _read(scheme_of: Callable[[Config], Scheme], config: Config) -> Stored:
    try:
        return scheme_of(config)
    except (ArgumentError, ArgumentTypeError) as error:  # the rest of the model can still be warmed
        return Uncovered(str(error))


def _everywhere(scheme_of: Callable[[Config], Scheme]) -> Callable[[Config], Iterable[Rule]]:
    return lambda config: [Rule(None, _read(scheme_of, config))]


def _gptq(config: Config) -> Iterator[Rule]:
    dynamic = config.section("dynamic")
    for pattern in map(str, dynamic.values):
        names = Names("dynamic", "re:" + pattern.removeprefix("-:").removeprefix("+:"))
        own = schemes.overridden(config, dynamic.section(pattern).values)
        yield Rule(names, None if pattern.startswith("-:") else _read(schemes.gptq, own))
    default = _read(schemes.gptq, config)
    if config.flag("lm_head", False):
        yield Rule(Names("lm_head", "lm_head"), default)
    if isinstance(listed := config.get("modules_in_block_to_quantize"), list):  # parts of names, alone or in lists
        parts = (part for each in listed for part in (each if isinstance(each, list) else [each]))
        yield Rule(Names("modules_in_block_to_quantize", [f"*{part}*" for part in parts]), default)
    else:
        yield Rule(None, default)


def _modelopt(config: Config) -> Iterator[Rule]:
    if config.get("quant_algo") == "mixed_precision":
        layers, names = config.section("quantized_layers"), dict[Stored, list[str]]()
        for name in layers.values:
            names.setdefault(_read(schemes.modelopt, layers.section(name)), []).append(name)
        yield from (Rule(Names("quantized_layers", each), stored) for stored, each in names.items())
    elif config.get("quant_algo") is not None:  # without one, only the KV cache is quantised
        yield Rule(None, _read(schemes.modelopt, config))


def _compressed_tensors(config: Config) -> Iterator[Rule]:
    if config.get("transform_config") or config.section("sparsity_config").get("format", "dense") != "dense":
        yield Rule(None, Uncovered("its weights are rotated, or stored sparse"))
    listed, by_class = config.section("config_groups"), []
    for name in listed.values:
        group = listed.section(name)
        if group.get("weights"):
            group = schemes.overridden(group, {"format": group.get("format", config.get("format"))})
            stored, targets = _read(schemes.compressed_tensors, group), group.get("targets", ["Linear"])
            yield Rule(names := Names("targets", targets), stored)
            by_class += [Rule(None, stored)] * ("Linear" in names)
    yield from by_class  # a module's name wins over its class


_RULES: dict[str, Callable[[Config], Iterable[Rule]]] = {
    "fp8": _everywhere(schemes.fp8),
    "fbgemm_fp8": _everywhere(lambda config: schemes.BY_ROW),
    "gptq": _gptq,
    "awq": _everywhere(schemes.awq),
    "compressed-tensors": _compressed_tensors,
    "mxfp4": lambda config: [Rule(Names("mxfp4", "experts"), schemes.MXFP4)],
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
}
