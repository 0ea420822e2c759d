"""Runs a module whose tensors are on this machine as if they were on the device, while a graph function is recorded."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from .. import _effects, _results
from .._arrays import Array, as_array
from .._errors import GraphError, UnsupportedError
from .._native import Handle
from .._tensor import Tensor
from ._device import DEVICE, Device, device, standing_in
from ._missing import MissingOperator
from ._recording import announced
from ._storage import Geometry, contents_of, held_of, is_on_device, type_of

# A weight answers these from where it is, since nothing on the device has values yet.
_READS = ("item", "tolist", "numpy", "__bool__", "__int__", "__index__", "__float__", "__repr__", "__format__")
# Under autocast, these would convert their weights at each launch.
_PRODUCTS = ("linear", "addmm", "matmul", "conv1d", "conv2d", "conv3d")
# These take the lengths of packed sequences from the CPU, as their second argument.
_TAKE_LENGTHS = ("_pack_padded_sequence", "_pad_packed_sequence", "lstm", "gru", "rnn_tanh", "rnn_relu")


class Weights:
    """The copies on the device of tensors that outlive a call. The graphs for all shapes share them."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        # Holding a tensor keeps any other from getting its address.
        self._owners = {_address(each): each for each in tensors if not torch.nn.parameter.is_lazy(each)}
        self.copies: dict[Hashable, torch.Tensor] = {}

    def has(self, tensor: torch.Tensor) -> bool:
        return _address(tensor) in self._owners

    def copy_of(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        key = _address(tensor), dtype, tensor.layout is torch.strided and Geometry.of(tensor)
        if key not in self.copies:
            # Such a tensor can serve a later call outside inference mode too.
            with torch.inference_mode(False):
                self.copies[key] = _holding(device().session.upload(as_array(tensor.detach().to(dtype))))
        return self.copies[key]


class _Taken(NamedTuple):
    """A storage that the module has made, with its bytes at the time when they were copied to the device."""

    on_host: Array
    before: bytes
    on_device: Any


class _OnDevice(TorchFunctionMode):  # type: ignore[misc]
    """Puts copies in place of this machine's tensors, wherever a call concerns a weight or the device."""

    def __init__(self, weights: Sequence[Weights], precision: torch.dtype | None) -> None:
        super().__init__()
        self._weights = weights
        self._precision = precision
        # The module may write to a storage of its own. So from its first use here, the copy is the only one.
        self.taken: dict[Hashable, _Taken] = {}
        # It may also reshape such a tensor in place, so each keeps the one that stands for it, by its id.
        self._twins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if not any(self._concerns_device(each, name) for each in tree_leaves((args, kwargs))):
            return function(*args, **kwargs)
        if name == "__get__":
            value = function(self.moved(args[0]) if id(args[0]) in self._twins else args[0])
            return DEVICE if isinstance(value, torch.device) else value
        if name == "__set__" and not is_on_device(args[0]):
            raise _effects.changes_state("a tensor")
        with self._following_the_cpus_autocast():
            return self._call(function, name, args, kwargs)

    def _call(self, function: Any, name: str, given: Any, options: dict[str, Any]) -> Any:
        narrows = name in _PRODUCTS and torch.is_autocast_enabled(DEVICE.type)
        has_lengths = name in _TAKE_LENGTHS and getattr(given[1], "dtype", None) is torch.int64
        lengths = given[1] if has_lengths else None
        args, kwargs = tree_map(lambda each: each if each is lengths else self.moved(each, narrows), (given, options))
        if name in ("cpu", "cuda"):
            return args[0]
        if name == "to":
            args = [DEVICE if isinstance(each, str | torch.device) else each for each in args]
        return function(*args, **(kwargs | {"device": DEVICE} if "device" in kwargs else kwargs))

    def _following_the_cpus_autocast(self) -> contextlib.AbstractContextManager[Any]:
        """A module may turn autocast on or off for the device that it takes itself to be on."""
        is_enabled = torch.is_autocast_enabled("cpu")
        if is_enabled == bool(self._precision):
            return contextlib.nullcontext()
        switch: contextlib.AbstractContextManager[Any]
        switch = torch.autocast(DEVICE.type, torch.get_autocast_dtype("cpu"), is_enabled)
        return switch

    def _concerns_device(self, value: Any, name: str) -> bool:
        if not isinstance(value, torch.Tensor):
            return False
        is_weight = any(weights.has(value) for weights in self._weights)
        return is_on_device(value) or _address(value) in self.taken or (is_weight and name not in _READS)

    def moved(self, value: Any, narrows: bool = False) -> Any:
        if not isinstance(value, torch.Tensor) or is_on_device(value):
            return value
        for weights in self._weights:
            if weights.has(value):
                is_narrowed = narrows and value.dtype is torch.float32
                return weights.copy_of(value, torch.get_autocast_dtype(DEVICE.type) if is_narrowed else value.dtype)
        if _address(value) not in self.taken:
            whole = as_array(value.new_empty(0).set_(value.untyped_storage()))
            storage = _holding(device().session.copy(whole)).untyped_storage()
            self.taken[_address(value)] = _Taken(whole, whole.tobytes(), storage)
        if id(value) not in self._twins:
            self._twins[id(value)] = value, Geometry.of(value).over(self.taken[_address(value)].on_device)
        return self._twins[id(value)][1]


def trace(
    on: Device,
    module: torch.nn.Module,
    arguments: Callable[[list[torch.Tensor]], Any],
    inputs: Sequence[Tensor],
    weights: Sequence[Weights],
    precision: torch.dtype | None,
) -> tuple[_results.Builder, list[Tensor]]:
    """Records the call, and gives its result in parts. With a precision, a result in that type becomes f32."""
    mode = _OnDevice(weights, precision)
    outputs: list[torch.Tensor] = []
    args, kwargs = arguments([_holding(each._held) for each in inputs])
    with standing_in(on), announced():
        try:
            with _effects.refused((module, args, kwargs)), _settings(precision), mode:
                result = module(*args, **kwargs)
        except MissingOperator as error:
            raise UnsupportedError(
                f"the module uses {error.op}, which the device lacks; run that part in PyTorch"
            ) from None
        _refuse_writes(on, inputs, weights)
        if any(each.on_host.tobytes() != each.before for each in mode.taken.values()):
            raise GraphError("the module writes to a tensor through NumPy after it has used it; write with PyTorch")
        build = _results.take_apart(result, outputs, is_on_device)
        moved = [mode.moved(each) for each in outputs]
        return build, [Tensor(on.session, held_of(each.float() if each.dtype is precision else each)) for each in moved]


@contextlib.contextmanager
def _settings(precision: torch.dtype | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # The quick way of PyTorch's transformer layers needs nested tensors.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        for place in (DEVICE.type, "cpu"):
            stack.enter_context(torch.autocast(place, precision or torch.bfloat16, enabled=bool(precision)))
        yield


def _refuse_writes(on: Device, inputs: Sequence[Tensor], weights: Sequence[Weights]) -> None:
    has_written = on.session.tape.has_written
    if any(has_written(each._held) for each in inputs):
        raise GraphError(
            "the module writes to an argument in place, and the device would not change the caller's tensor; "
            "clone() the argument in forward, or use the operation's form that is not in place"
        )
    for copy in (copy for each in weights for copy in each.copies.values()):
        whole = contents_of(copy.untyped_storage())
        if has_written(whole) or copy.shape != whole.shape or not copy.is_contiguous():
            raise _effects.changes_state("a tensor in place")


def _holding(held: Handle) -> torch.Tensor:
    return Geometry.of(torch.empty(held.shape, dtype=type_of(held), device="meta")).holding(held)


def _address(tensor: torch.Tensor) -> Hashable:
    """It is the same for all views of a storage."""
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else ("sparse", id(tensor))
