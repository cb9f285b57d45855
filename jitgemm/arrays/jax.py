"""JAX arrays. JAX has no current stream to join, so they travel by DLPack and the call synchronises."""

from typing import Any

import jax

from jitgemm.arrays.library import Library, Loan
from jitgemm.arrays.view import Signature
from jitgemm.errors import ArgumentTypeError
from jitgemm.gpu import streams


class Jax(Library):
    is_immutable = True
    unordered_dlpack_stream = None  # JAX then waits on the host

    def lend(
        self, array: Any, name: str, borrower: Library, stream: int | None, loans: list[Loan]
    ) -> tuple[int, Signature]:
        if isinstance(array, jax.core.Tracer):
            raise ArgumentTypeError(f"{name} is a JAX tracer; call jitgemm outside jit, grad and vmap")
        if name == "out":
            raise ArgumentTypeError("JAX arrays are immutable; leave out= out and use the result")
        return super().lend(array, name, borrower, stream, loans)

    def lend_result(self, result: Any, stream: int | None, loans: list[Loan]) -> None:
        """Nothing is queued once it is delivered."""

    def deliver(self, result: Any, stream: int | None) -> Any:
        if stream is not None:
            streams.synchronize(result.device, stream)
        return jax.dlpack.from_dlpack(result)
