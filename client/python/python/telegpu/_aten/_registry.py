"""Gives PyTorch's dispatcher a kernel for each operator that the device can run."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves

from . import _memory, _reading
from ._decompositions import COMPOSITES, DECOMPOSITIONS
from ._device import DEVICE
from ._generators import with_generator
from ._kernel import Kernel
from ._lowerings import LOWERINGS
from ._lowerings.table import operators
from ._missing import run_missing

aten = torch.ops.aten

# PyTorch builds these from an operator with `out`, which only its own devices have.
_DECOMPOSED_ANYWAY = operators("linspace logspace eye eye.m nan_to_num huber_loss_backward smooth_l1_loss_backward")
# PyTorch's decomposition of this gives other results than the operator.
_NEVER_DECOMPOSED = operators("_scaled_dot_product_flash_attention_for_cpu")

_kernels: dict[Any, Callable[..., Any]] = {}
# A library's kernels go when it does.
_operators = torch.library.Library("aten", "IMPL")
_all_namespaces = torch.library.Library("_", "IMPL")


def register() -> None:
    borrowed = {op: each for op, each in decomposition_table.items() if _takes_decomposition(op)}
    implementations = {**borrowed, **DECOMPOSITIONS, **LOWERINGS}
    # An operator in place may be all that PyTorch's own devices have, while only its plain form is decomposed.
    for op, implementation in {**decomposition_table, **implementations}.items():
        in_place = _in_place_form(op)
        if in_place is not None and (op in LOWERINGS or _has_kernel(in_place, "CPU")):
            _kernels[in_place] = Kernel(in_place, op, implementation)
    _kernels.update({op: Kernel(op, op, implementation) for op, implementation in implementations.items()})
    _kernels.update(COMPOSITES)
    for op, extend in [
        (aten._to_copy.default, _memory.moving),
        (aten.index.Tensor, _reading.index_with_masks),
        (aten._index_put_impl_.default, _reading.put_with_masks),
    ]:
        _kernels[op] = extend(_kernels[op])
    steps = _kernels[aten.arange.start_step]
    _kernels[aten.arange.default] = functools.partial(steps, 0)
    _kernels[aten.arange.start] = steps
    for op, kernel in _kernels.items():
        # Autograd follows such an operator into its parts, and has no gradient for a kernel in their place.
        if _has_kernel(op, "CompositeImplicitAutograd"):
            continue
        takes_generator = any(each.name == "generator" for each in op._schema.arguments)
        _operators.impl(op, with_generator(kernel) if takes_generator else kernel, "PrivateUse1")
    _all_namespaces.fallback(_other_operator, "PrivateUse1")
    # With this, `Module.to` moves a parameter's data and keeps the parameter, so tied weights stay tied.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _operators.impl(aten._has_compatible_shallow_copy_type.default, _can_take_data, key)


def _has_kernel(op: Any, key: str) -> bool:
    try:
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))
    except RuntimeError:
        # Some operators are known only to TorchScript.
        return False


def _takes_decomposition(op: Any) -> bool:
    """Where PyTorch has a kernel for any device, that one is used."""
    if getattr(op, "namespace", None) != "aten" or op in _NEVER_DECOMPOSED:
        return False
    is_plain = not any(result.alias_info for result in op._schema.returns)
    is_own = _has_kernel(op, "CPU") and not _has_kernel(op, "CompositeImplicitAutograd")
    return op in _DECOMPOSED_ANYWAY or (is_plain and is_own)


def _inputs(op: Any) -> list[str]:
    return [str(each.type) for each in op._schema.arguments if not each.is_out]


def _overloads(name: str) -> list[Any]:
    packet = getattr(aten, name, None)
    return [] if packet is None else [getattr(packet, overload) for overload in packet.overloads()]


def _in_place_form(op: Any) -> Any:
    if getattr(op, "namespace", None) != "aten" or any(each.alias_info for each in op._schema.arguments):
        return None
    for other in _overloads(op._schema.name.removeprefix("aten::") + "_"):
        is_dispatched = _has_kernel(other, "CPU") or _has_kernel(other, "CompositeExplicitAutograd")
        if is_dispatched and _inputs(other) == _inputs(op) and torch.Tag.inplace_view not in other.tags:
            return other
    return None


@functools.cache
def _plain_form(op: Any) -> Any:
    """Finds the operator that gives what this one writes to `out`. A factory's has four further options."""
    options = ["Optional[int]", "Optional[int]", "Optional[Device]", "Optional[bool]"]
    for other in _overloads(op._schema.name.removeprefix("aten::")) if op.namespace == "aten" else []:
        if other in _kernels and _inputs(other) in (_inputs(op), _inputs(op) + options):
            return other
    return None


def _other_operator(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    names = [each.name for each in op._schema.arguments if each.is_out]
    plain = _plain_form(op) if names else None
    if plain is None:
        return run_missing(op, args, kwargs)
    targets = [kwargs.pop(name) for name in names]
    parameters = {each.name for each in plain._schema.arguments}
    if "device" in parameters:
        kwargs["device"] = targets[0].device
    if "dtype" in parameters and kwargs.get("dtype") is None:
        kwargs["dtype"] = targets[0].dtype
    for target, result in zip(targets, tree_leaves(plain(*args, **kwargs)), strict=True):
        if not torch.can_cast(result.dtype, target.dtype):
            raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {target.dtype}")
        target.resize_(result.shape).copy_(result)
    return targets[0] if len(targets) == 1 else tuple(targets)


def _can_take_data(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    return all(each.layout is torch.strided and each.device.type in ("cpu", DEVICE.type) for each in (tensor, other))
