"""Which kernel family serves a problem."""

import functools

from jitgemm import forks
from jitgemm.errors import ConfigError, UnsupportedError
from jitgemm.kernels import EVERY_FAMILY, families_for
from jitgemm.kernels.family import Family, SearchSpace
from jitgemm.planning import verdict
from jitgemm.planning.nearest import nearest_legal
from jitgemm.spec.config import Config
from jitgemm.spec.target import Target
from jitgemm.spec.traits import Traits


@functools.cache
@forks.postponed()
def search_space_of(family: Family, traits: Traits, target: Target, wanted: Config) -> SearchSpace:
    return family.search_space(traits, target, wanted)


def able_families(traits: Traits, target: Target, wanted: Config) -> list[Family]:
    """Those that can serve such problems, in order of preference. Raises if there is none."""
    if traits.window and wanted.kernel not in (None, *families_for(traits)):
        raise UnsupportedError(f"the {wanted.kernel} kernels do not convolve; leave the family to the planner")
    families = (EVERY_FAMILY[wanted.kernel],) if wanted.kernel else _on_offer(traits, target)
    refusals = {family: family.refusal(traits, target) for family in families}
    able = [family for family, refusal in refusals.items() if refusal is None]
    if not able:
        raise UnsupportedError("; ".join(dict.fromkeys(filter(None, refusals.values()))))
    return able


def choose_family(traits: Traits, target: Target, wanted: Config) -> Family:
    """The first that can complete `wanted`. The error for a config that none can is the nearest family's."""
    announce_if_held_back(traits, target, wanted)
    return _first_to_complete(traits, target, wanted, () if wanted.kernel else _on_offer(traits, target))


def announce_if_held_back(traits: Traits, target: Target, wanted: Config) -> None:
    if _is_held_back(traits, target, wanted):
        verdict.announce(target)


# Equal targets may differ in what is on offer, so that is part of the key.
@functools.cache
def _first_to_complete(traits: Traits, target: Target, wanted: Config, on_offer: tuple[Family, ...]) -> Family:
    errors, families = [], able_families(traits, target, wanted)
    for family in families:
        try:
            search_space_of(family, traits, target, wanted)
        except ConfigError as error:
            errors.append(error)
        else:
            return family
    closest = min(errors, key=lambda error: len(error.rules))
    nearest = nearest_legal(wanted, functools.partial(_completions, families, traits, target))
    advice = "\nThe nearest legal configs:" * bool(nearest) + "".join(f"\n  {config}" for config in nearest)
    refusals = [family.refusal(traits, target) for family in on_offer]
    if _is_held_back(traits, target, wanted):
        refusals.append(f"the {verdict.FAMILY} kernels could complete it, but {verdict.why_disabled(target)}")
    others = "".join(f"\nNote that {refusal}." for refusal in refusals if refusal)
    raise ConfigError(f"{closest}{others}{advice}", closest.rules)


def passed_over(traits: Traits, target: Target, wanted: Config) -> list[tuple[str, str]]:
    """The name of each family that is preferred to the chosen one, and why it does not serve."""
    chosen, reasons = choose_family(traits, target, wanted), []
    for name, family in families_for(traits).items():
        if family is chosen or wanted.kernel:
            break
        if name == verdict.FAMILY and not verdict.applies_to(target):
            continue
        if name == verdict.FAMILY and _is_held_back(traits, target, wanted):
            reasons.append((name, verdict.why_disabled(target)))
            continue
        if refusal := family.refusal(traits, target):
            reasons.append((name, refusal))
            continue
        try:
            search_space_of(family, traits, target, wanted)
        except ConfigError as error:
            reasons.append((name, f"the config breaks its rules ({', '.join(error.rules)})"))
    return reasons


def _on_offer(traits: Traits, target: Target) -> tuple[Family, ...]:
    """To a config that names none."""
    families = families_for(traits)
    return tuple(family for name, family in families.items() if name != verdict.FAMILY or verdict.is_enabled(target))


def _is_held_back(traits: Traits, target: Target, wanted: Config) -> bool:
    """Whether only the lack of a self-test keeps its family from serving."""
    if wanted.kernel or not verdict.applies_to(target) or verdict.is_enabled(target):
        return False
    family = EVERY_FAMILY[verdict.FAMILY]
    return not family.refusal(traits, target) and can_complete(family, traits, target, wanted)


@functools.cache
def can_complete(family: Family, traits: Traits, target: Target, wanted: Config) -> bool:
    try:
        return bool(search_space_of(family, traits, target, wanted))
    except ConfigError:
        return False


def _completions(families: list[Family], traits: Traits, target: Target, wanted: Config) -> list[Config]:
    """The search space of the first family that can complete `wanted`. No call will need it, so it is not cached."""
    for family in families:
        try:
            space = family.search_space(traits, target, wanted)
        except ConfigError:
            continue
        return [each for each in map(space.config, range(len(space))) if wanted.elastic or not each.elastic]
    return []
