"""`plan`, `configs` and `explain`: what the planner chooses for a problem, what it could choose, and why."""

from typing import Any

from jitgemm.api.keywords import takes
from jitgemm.dispatch.images import checked_weight_layout
from jitgemm.dispatch.plan import Plan
from jitgemm.errors import ArgumentTypeError
from jitgemm.explaining.choice import candidates
from jitgemm.explaining.experts import layer_explanation
from jitgemm.explaining.explanation import Explanation, explanation_of
from jitgemm.gpu import driver
from jitgemm.spec import checks
from jitgemm.spec.config import Config
from jitgemm.spec.options import OPTIONS, Options, options_from
from jitgemm.spec.problem import Problem
from jitgemm.spec.target import parse_target
from jitgemm.text import shown


@takes(OPTIONS)
def plan(problem: Problem, *, target: str | None = None, weight_layout: str | None = None, **options: Any) -> Plan:
    """Chooses the kernel for `problem`. It is compiled, or read from the cache, by the plan's first call.

    `target` is a card such as "h100", or "sm_90a:114", and defaults to the current GPU. With one, no GPU is needed.
    `weight_layout` is as for `conv2d`.
    """
    checked = _options("plan", problem, options)
    chosen = driver.current_target() if target is None else parse_target(target)
    return Plan(problem, chosen, checked, checked_weight_layout(weight_layout))


@takes(OPTIONS)
def configs(problem: Problem, *, target: str | None = None, **options: Any) -> list[Config]:
    """The legal configs that the planner weighs for `problem`, from every family, with the fastest estimate first.

    `config` keeps those that agree with it, and may name shapes that the planner would not try by itself. An empty
    problem has no configs. A packed weight's are those that decode it in each tile, if any family can.
    """
    checked = _options("configs", problem, options)
    return list(candidates(problem, driver.target_named(target), checked))


@takes(OPTIONS)
def explain(problem: Problem, *, target: str | None = None, **options: Any) -> Explanation:
    """What `plan` chooses with the same arguments, why, and how that fills the GPU. With a `target`, none is needed.

    The kernel is compiled, or read from the cache, to count its registers. For an expert layer, which has no plan,
    it gives the launches of `moe` and explains both GEMMs.
    """
    checked = _options("explain", problem, options)
    return (layer_explanation if problem.top_k else explanation_of)(problem, driver.target_named(target), checked)


def _options(function: str, problem: Problem, keywords: dict[str, Any]) -> Options:
    if not isinstance(problem, Problem):
        raise ArgumentTypeError(f"problem must be a jitgemm.Problem, not {shown(problem)}")
    checks.keywords(function, keywords, OPTIONS)
    return options_from(keywords, problem.grouping)
