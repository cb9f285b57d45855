"""Which kernel family serves a problem."""

import functools

from jitgemm.kernels import FAMILIES
from jitgemm.kernels.family import Family, Menu
from jitgemm.spec.config import Config
from jitgemm.spec.errors import ConfigError, UnsupportedError
from jitgemm.spec.problem import Traits
from jitgemm.spec.target import Target


@functools.cache
def menu_of(family: Family, traits: Traits, target: Target, wanted: Config) -> Menu:
    return family.menu(traits, target, wanted)


def able_families(traits: Traits, target: Target, wanted: Config) -> list[Family]:
    """Those that can serve such problems, in order of preference. Raises if there is none."""
    families = [FAMILIES[wanted.kernel]] if wanted.kernel else list(FAMILIES.values())
    refusals = {family: family.refusal(traits, target) for family in families}
    able = [family for family, refusal in refusals.items() if refusal is None]
    if not able:
        raise UnsupportedError("; ".join(dict.fromkeys(filter(None, refusals.values()))))
    return able


@functools.cache
def choose_family(traits: Traits, target: Target, wanted: Config) -> Family:
    """The first that can complete `wanted`. The error for a config that none can is the nearest family's."""
    errors = []
    for family in able_families(traits, target, wanted):
        try:
            menu_of(family, traits, target, wanted)
        except ConfigError as error:
            errors.append(error)
        else:
            return family
    raise min(errors, key=lambda error: len(error.rules))
