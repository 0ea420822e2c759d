"""Operators on lists of tensors, which optimisers use. Each is one macro, where PyTorch would call one for each tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._ops import maximum, sqrt, where
from ..._tensor import Tensor
from . import elementwise  # noqa: F401 (its lowerings are used for each tensor)
from .table import LOWERINGS, Lowering, lowers, on_meta, operators, widened

Tensors = Sequence[Tensor]

# Each operator on lists, with its overloads, and the operator that it applies.
_FOR_EACH = {
    "add.Scalar add.List add.ScalarList add.Tensor": "add.Tensor",
    "sub.Scalar sub.List sub.ScalarList": "sub.Tensor",
    "mul.Scalar mul.List mul.ScalarList mul.Tensor": "mul.Tensor",
    "div.Scalar div.List div.ScalarList div.Tensor": "div.Tensor",
    "addcmul.Scalar addcmul.ScalarList": "addcmul",
    "addcdiv.Scalar addcdiv.ScalarList": "addcdiv",
    "lerp.Scalar": "lerp.Scalar",
    "sqrt": "sqrt",
}


def _for_each(op: Any, is_in_place: bool) -> Lowering:
    function = LOWERINGS[op].function
    count = sum(not each.kwarg_only for each in op._schema.arguments)

    def lowering(*lists: Any, given: Any, **options: Any) -> list[Tensor] | None:
        results = []
        for at, target in enumerate(lists[0]):
            own, metas = ([each[at] if type(each) is list else each for each in side] for side in (lists, given))
            like = op(*map(on_meta, metas[:count]))
            results.append(function(*own, **options, like=like, given=metas))
            if is_in_place:
                if like.shape != target.shape or not torch.can_cast(like.dtype, metas[0].dtype):
                    raise RuntimeError(f"a result of {like.dtype} {list(like.shape)} does not fit in its tensor")
                _store(target, results[-1])
        return None if is_in_place else results

    return Lowering(lowering, takes_numbers=True)


for _names, _single in _FOR_EACH.items():
    for _name in _names.split():
        _packet, _dot, _overload = _name.partition(".")
        for _ending in ("", "_"):
            for _op in operators(f"_foreach_{_packet}{_ending}{_dot}{_overload}"):
                LOWERINGS[_op] = _for_each(operators(_single)[0], bool(_ending))


def _store(target: Tensor, value: Tensor, skips: Tensor | None = None) -> None:
    value = value._cast(target.dtype)
    target.assign(value if skips is None else where(skips.reshape(()), target, value))


def _unscaled(gradient: Tensor, scale: Tensor | None, skips: Tensor | None, maximize: bool) -> Tensor:
    """A fused optimiser does the gradient scaler's work too."""
    if scale is not None:
        _store(gradient, widened(gradient) / scale.reshape(()), skips)
    return -widened(gradient) if maximize else widened(gradient)


def _adam(is_decoupled: bool) -> Any:
    def step(
        weights: Tensors,
        gradients: Tensors,
        means: Tensors,
        squares: Tensors,
        peaks: Tensors,
        counts: Tensors,
        *,
        lr: Tensor,
        beta1: Tensor,
        beta2: Tensor,
        weight_decay: Tensor,
        eps: Tensor,
        amsgrad: bool,
        maximize: bool,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
    ) -> None:
        for at, weight in enumerate(weights):
            kind = widened(weight).dtype
            gradient = _unscaled(gradients[at], grad_scale, found_inf, maximize)
            start = widened(weight)
            if is_decoupled:
                start = start * (1 - lr * weight_decay)._cast(kind)
            else:
                gradient = gradient + start * weight_decay._cast(kind)
            mean = widened(means[at]) * beta1._cast(kind) + gradient * (1 - beta1)._cast(kind)
            square = widened(squares[at]) * beta2._cast(kind) + gradient * gradient * (1 - beta2)._cast(kind)
            peak = maximum(widened(peaks[at]), square) if amsgrad else square
            rate = (lr / (1 - beta1 ** counts[at]))._cast(kind)
            spread = sqrt(peak) / sqrt(1 - beta2 ** counts[at])._cast(kind) + eps._cast(kind)
            _store(weight, start - rate * mean / spread, found_inf)
            _store(means[at], mean, found_inf)
            _store(squares[at], square, found_inf)
            if amsgrad:
                _store(peaks[at], peak, found_inf)

    return step


lowers("_fused_adam_ _fused_adam_.tensor_lr", takes_numbers=True)(_adam(is_decoupled=False))
lowers("_fused_adamw_ _fused_adamw_.tensor_lr", takes_numbers=True)(_adam(is_decoupled=True))


@lowers("_fused_sgd_ _fused_sgd_.tensor_lr", takes_numbers=True)
def sgd(
    weights: Tensors,
    gradients: Tensors,
    velocities: Tensors,
    *,
    weight_decay: Tensor,
    momentum: Tensor,
    lr: Tensor,
    dampening: Tensor,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    for at, weight in enumerate(weights):
        kind = widened(weight).dtype
        move = _unscaled(gradients[at], grad_scale, found_inf, maximize) + widened(weight) * weight_decay._cast(kind)
        if velocities:
            kept = widened(velocities[at]) * momentum._cast(kind)
            velocity = move if is_first_step else kept + move * (1 - dampening)._cast(kind)
            _store(velocities[at], velocity, found_inf)
            move = move + velocity * momentum._cast(kind) if nesterov else velocity
        _store(weight, widened(weight) - move * lr._cast(kind), found_inf)
