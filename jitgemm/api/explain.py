"""`configs` and `explain`: what the planner could choose, and what it does."""

from jitgemm.explaining.explanation import Explanation, explanation_of
from jitgemm.planning.ranking import ranked
from jitgemm.runtime import driver
from jitgemm.spec.config import Config
from jitgemm.spec.errors import ArgumentError, DriverError
from jitgemm.spec.options import options_for
from jitgemm.spec.problem import Problem
from jitgemm.spec.target import Target, parse_target


def configs(
    problem: Problem,
    *,
    target: str | None = None,
    config: Config | None = None,
    sm_count: int | None = None,
    batch_invariant: bool = False,
    expected_m: int | None = None,
) -> list[Config]:
    """The legal configs that the planner weighs for `problem`, from every family, with the fastest estimate first.

    `config` keeps those that agree with it, and may name shapes that the planner would not try by itself. The options
    mean what they do for `plan`. An empty problem has no configs.
    """
    options = options_for(
        problem, sm_count=sm_count, config=config, batch_invariant=batch_invariant, expected_m=expected_m
    )
    return list(ranked(problem, _target(target), options))


def explain(
    problem: Problem,
    *,
    target: str | None = None,
    sm_count: int | None = None,
    config: Config | None = None,
    constant_b: bool = False,
    batch_invariant: bool = False,
    dynamic: str | None = None,
    expected_m: int | None = None,
) -> Explanation:
    """What `plan` chooses with the same arguments, why, and how that fills the GPU. With a `target`, none is needed.

    The kernel is compiled, or read from the cache, to count its registers.
    """
    options = options_for(
        problem,
        sm_count=sm_count,
        config=config,
        constant_b=constant_b,
        batch_invariant=batch_invariant,
        dynamic=dynamic,
        expected_m=expected_m,
    )
    return explanation_of(problem, _target(target), options)


def _target(name: str | None) -> Target:
    if name is not None:
        return parse_target(name)
    try:
        return driver.device(driver.current_device()).target
    except DriverError as error:
        raise ArgumentError('there is no GPU here to take the target from; name one, as in target="h100"') from error
