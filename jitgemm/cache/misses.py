"""What happens when a call needs a kernel that the cache lacks."""

import logging
import os

from jitgemm.spec import checks
from jitgemm.spec.errors import MissError

POLICIES = ("compile", "warn", "error")

_log = logging.getLogger("jitgemm")

# Set by `freeze`, and then it overrides the environment.
chosen: str | None = None


def policy() -> str:
    value = chosen or os.environ.get("JITGEMM_ON_MISS", "").strip().lower() or "compile"
    return checks.choice("JITGEMM_ON_MISS", value, POLICIES)


def missed(what: str, command: str) -> None:
    """Returns if `what` may be compiled. `command` is the one that would have warmed it."""
    current = policy()
    if current == "error":
        cause = "jitgemm.freeze()" if chosen else "JITGEMM_ON_MISS=error"
        raise MissError(
            f"the cache lacks {what}, and {cause} forbids compiling. To warm it, run:\n  {command}", command
        )
    level = logging.WARNING if current == "warn" else logging.INFO
    _log.log(
        level, "compiling %s, which the cache lacks. To warm it, run:\n  %s", what, command, extra={"command": command}
    )
