"""torch tensors."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from jitgemm.arrays.library import Loan, not_on_gpu
from jitgemm.arrays.pooled import PooledLibrary
from jitgemm.arrays.view import FROM_TORCH, Signature, View
from jitgemm.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from jitgemm.gpu import streams
from jitgemm.spec.formats import DTYPES

_Tensor = torch.Tensor
_DTYPES = {name: getattr(torch, dtype.long_name) for name, dtype in DTYPES.items()}


if torch.__version__ < "2.5":
    raise UnsupportedError(f"jitgemm takes the tensors of torch 2.5 and later, not {torch.__version__}; upgrade torch")

# The shortcuts that torch.compile's own output takes. Each public equivalent costs about as much as a launch.
_guards = torch._C._dynamo.guards

_UNSEEN = "cannot see this call; use jitgemm.integrations.torch"


class Torch(PooledLibrary):
    array_type = _Tensor
    forward_ad = forward_ad
    records_gradients = staticmethod(torch.is_grad_enabled)

    has_guards = True
    changed = staticmethod(torch._C._increment_version)
    modes = staticmethod(torch._C._len_torch_dispatch_stack)  # make_fx is one, which newer guards do not see

    def __init__(self) -> None:
        super().__init__()
        if torch.backends.cuda.is_built():
            vars(self)["current_stream"] = torch._C._cuda_getCurrentRawStream

    def describe(self, array: Any, name: str, stream: int | None, loans: list[Loan]) -> tuple[int, Signature]:
        if not isinstance(array, _Tensor):
            return super().describe(array, name, stream, loans)
        device = self.device_of(array, name)
        _check_nothing_watches(array, name)
        try:
            pointer, strides = array.data_ptr(), array.stride()
        except RuntimeError as error:
            raise ArgumentTypeError(f"{name} must be a dense tensor with memory of its own: {error}") from error
        if array.is_neg():  # the imaginary part of a conjugate, negated only in name
            raise ArgumentTypeError(f"{name} is lazily negated; call .resolve_neg() on it first")
        if stream is not None:
            self.lend_to_stream([array], device, stream, loans)
        return pointer, (array.shape, strides, array.dtype, device, pointer & 15, FROM_TORCH)

    def device_of(self, array: Any, name: str) -> int:
        if not array.is_cuda:
            raise not_on_gpu(name, "the CPU" if array.is_cpu else str(array.device))
        return int(array.get_device())

    def memory_of(self, array: Any) -> Any:
        return array.untyped_storage()

    def lend_to_stream(self, arrays: Sequence[Any], device: int, stream: int, loans: list[Loan]) -> None:
        # The allocator can wait for a stream by itself, which lets it take memory back when it runs short. That needs
        # memory that is its own, and a stream that will still exist when the tensor is freed.
        if stream == self.current_stream(device):
            return
        lasting = None if streams.is_capturing(device, stream) else streams.torch_streams().get(stream)
        for array in arrays:
            if (memory := array.untyped_storage()).resizable() and lasting is not None:
                array.record_stream(lasting)
            else:
                loans.append(Loan(memory))

    def assume_own_captures(self) -> None:
        """For a process in which only torch captures graphs."""
        vars(self)["pool_is_capturing"] = torch.cuda.is_current_stream_capturing

    def pool_is_capturing(self) -> bool:
        if not hasattr(torch._C._CUDAGraph, "get_currently_capturing_graph"):  # as in 2.11; the keeper holds the memory
            return False
        try:
            return bool(torch._C._CUDAGraph.get_currently_capturing_graph())
        except RuntimeError:  # another library began the capture
            return False

    def guard(self, arrays: list[Any]) -> Callable[..., bool] | None:
        # It compares type, dispatch keys (so also lazy negation), dtype, device, requires_grad, sizes and strides.
        # The keys include the thread's own, so a guard fails under a tracer that is not a dispatch mode.
        if not all(isinstance(array, _Tensor) for array in arrays) or self.modes():
            return None
        if len(set(map(id, arrays))) < len(arrays):  # it refuses a tensor that comes twice, as with c=out
            guards = [self.guard([array]) for array in arrays]
            return lambda *others: all(guard and guard(other) for guard, other in zip(guards, others, strict=True))
        return _guards.TensorGuards(*arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]

    def empty(self, packed: View, stream: int | None) -> tuple[Any, int]:
        _, shape, strides, dtype, device, _, _ = packed
        if stream is None and torch._C._cuda_getDevice() == device:
            array = _guards._empty_strided_cuda(shape, strides, _DTYPES[dtype])
        else:
            with self._using(stream, device):
                array = torch.empty(shape, dtype=_DTYPES[dtype], device=device)
            if stream is not None:
                self.kept_for_graph(array, device, stream)
        return array, array.data_ptr()

    def lend_result(self, result: Any, stream: int | None, loans: list[Loan]) -> None:
        if stream is not None and stream != self.current_stream(device := self.device_of(result, "out")):
            super().lend_result(result, stream, loans)
            # The memory is from `stream`'s pool, but the caller will go on to use it on the current stream.
            if not streams.is_capturing(device, stream) and not torch.cuda.is_current_stream_capturing():
                result.record_stream(torch.cuda.current_stream(device))

    def wrote(self, out: Any, stream: int | None) -> None:
        if isinstance(out, _Tensor):
            self.changed((out,))  # so that autograd notices if it had saved the old values
        else:
            super().wrote(out, stream)

    def packed_copy(self, array: Any, axes: tuple[int, ...] | None, stream: int | None) -> Any:
        device = self.device_of(array, "the array")
        with self._using(stream, device):
            copy = (array.permute(axes) if axes else array).clone(memory_format=torch.contiguous_format)
        return self.kept_for_graph(copy, device, self.stream_for(device, stream))

    def _using(self, stream: int | None, device: int) -> Any:
        # The allocator reuses a block in the order of the stream that it was taken on.
        if stream is None or stream == self.current_stream(device):
            return contextlib.nullcontext()
        return torch.cuda.stream(
            torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)
        )


def _check_nothing_watches(tensor: Any, name: str) -> None:
    """Refuses a call that a derivative or a traced graph would silently lack."""
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(
            f"{name} requires grad, and autograd {_UNSEEN}, which has a backward pass, or call under torch.no_grad() "
            "or torch.inference_mode(), or detach it"
        )
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise ArgumentError(f"{name} has a tangent, and jitgemm has no forward-mode derivative; detach it")
    make_fx = sys.modules.get("torch.fx.experimental.proxy_tensor")  # slow to import, and idle until it is
    if torch._C._is_tracing() or (make_fx and make_fx.get_proxy_mode()):
        raise ArgumentError(f"torch is tracing a graph, and {_UNSEEN}, whose functions are operators")
