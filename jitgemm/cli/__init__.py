"""The `jitgemm` command."""

from collections.abc import Sequence

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    try:
        from jitgemm.cli.dispatching import dispatch  # here, since Ctrl-C may come while the commands are imported

        return dispatch(argv)
    except KeyboardInterrupt:
        return _INTERRUPTED
