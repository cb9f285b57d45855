"""Every error that jitgemm raises."""


class Error(Exception):
    """The base of all jitgemm errors."""


class ArgumentError(Error, ValueError):
    """An argument has a value that cannot work."""


class ArgumentTypeError(Error, TypeError):
    """An argument is the wrong kind of object, or has the wrong dtype."""


class ConfigError(ArgumentError):
    """A `Config` breaks the rules named in `rules`."""

    def __init__(self, message: str, rules: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.rules = rules


class UnsupportedError(ArgumentError):
    """The request makes sense, but no kernel serves it."""


class CompileError(Error, RuntimeError):
    """NVRTC is missing or refused a kernel. `log` is its output and `source` the rendered CUDA."""

    def __init__(self, message: str, log: str = "", source: str = "") -> None:
        super().__init__(message)
        self.log = log
        self.source = source


class MissError(Error, RuntimeError):
    """A kernel is not in the cache, and compiling is forbidden. `command` is the shell command that warms it."""

    def __init__(self, message: str, command: str = "") -> None:
        super().__init__(message)
        self.command = command


class DriverError(Error, RuntimeError):
    """There is no CUDA driver or GPU, or a driver call failed."""
