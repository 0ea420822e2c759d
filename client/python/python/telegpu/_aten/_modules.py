"""Runs a module whose tensors are on this machine as if they were on the device, while a graph function is recorded."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from .. import _effects, _results, _trees
from .._arrays import as_array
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


class _OnDevice(TorchFunctionMode):  # type: ignore[misc]
    """Puts copies in place of this machine's tensors, wherever a call concerns a weight or the device."""

    def __init__(self, weights: Sequence[Weights], precision: torch.dtype | None) -> None:
        super().__init__()
        self._weights = weights
        self._precision = precision
        # The module has made these storages itself, and may write to them. So from its first use here, a copy is the only one.
        self._taken: dict[Hashable, tuple[torch.Tensor, Any]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        leaves = tree_leaves((args, kwargs))
        if name == "__get__" or not any(self._concerns_device(each, name) for each in leaves):
            return function(*args, **kwargs)
        if name == "__set__" and not is_on_device(args[0]):
            raise _effects.changes_state("a tensor")
        args, kwargs = tree_map(lambda value: self.moved(value, name in _PRODUCTS), (args, kwargs))
        if name in ("cpu", "cuda"):
            return args[0]
        if name == "to":
            args = [DEVICE if isinstance(each, str | torch.device) else each for each in args]
        return function(*args, **(kwargs | {"device": DEVICE} if "device" in kwargs else kwargs))

    def _concerns_device(self, value: Any, name: str) -> bool:
        if not isinstance(value, torch.Tensor):
            return False
        is_weight = any(weights.has(value) for weights in self._weights)
        return is_on_device(value) or _address(value) in self._taken or (is_weight and name not in _READS)

    def moved(self, value: Any, is_for_product: bool = False) -> Any:
        if not isinstance(value, torch.Tensor) or is_on_device(value):
            return value
        for weights in self._weights:
            if weights.has(value):
                narrows = is_for_product and value.dtype is torch.float32
                return weights.copy_of(value, (narrows and self._precision) or value.dtype)
        if _address(value) not in self._taken:
            whole = value.new_empty(0).set_(value.untyped_storage())
            self._taken[_address(value)] = value, _holding(device().session.copy(as_array(whole))).untyped_storage()
        return Geometry.of(value).over(self._taken[_address(value)][1])


def trace(
    on: Device,
    module: torch.nn.Module,
    arguments: _trees.Tree,
    inputs: Sequence[Tensor],
    weights: Sequence[Weights],
    precision: torch.dtype | None,
) -> tuple[_results.Builder, list[Tensor]]:
    """Records the call, and gives its result in parts. With a precision, a result in that type becomes f32."""
    mode = _OnDevice(weights, precision)
    outputs: list[torch.Tensor] = []
    args, kwargs = _trees.unflatten(arguments, (_holding(each._held) for each in inputs))
    autocast = torch.autocast(DEVICE.type, precision) if precision else contextlib.nullcontext()
    with standing_in(on), announced():
        try:
            with _effects.refused((module, args, kwargs)), autocast, mode:
                result = module(*args, **kwargs)
        except MissingOperator as error:
            raise UnsupportedError(
                f"the module uses {error.op}, which the device lacks; run that part in PyTorch"
            ) from None
        _refuse_writes(on, inputs, weights)
        build = _results.take_apart(result, outputs, is_on_device)
        moved = [mode.moved(each) for each in outputs]
        return build, [Tensor(on.session, held_of(each.float() if each.dtype is precision else each)) for each in moved]


def _refuse_writes(on: Device, inputs: Sequence[Tensor], weights: Sequence[Weights]) -> None:
    has_written = on.session.tape.has_written
    if any(has_written(each._held) for each in inputs):
        raise GraphError(
            "the module writes to an argument in place, and the device would not change the caller's tensor; "
            "clone() the argument in forward, or use the operation's form that is not in place"
        )
    if any(has_written(contents_of(copy.untyped_storage())) for each in weights for copy in each.copies.values()):
        raise _effects.changes_state("a tensor in place")


def _holding(held: Handle) -> torch.Tensor:
    return Geometry.of(torch.empty(held.shape, dtype=type_of(held), device="meta")).holding(held)


def _address(tensor: torch.Tensor) -> Hashable:
    """It is the same for all views of a storage."""
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else ("sparse", id(tensor))
