"""The negative log-likelihood. It picks each target's class by comparing, so it joins the softmax's pass over a row."""

from __future__ import annotations

from ..._ops import where
from ..._tensor import Tensor
from .indexing import index_select
from .table import along, counting, full, lowers, widened

_NONE, _MEAN = 0, 1


def _weights(x: Tensor, target: Tensor, weights: Tensor | None, ignored: int) -> Tensor:
    """Gives each target's weight, and fails the launch if one is no class."""
    is_counted = target != ignored
    of_classes = full([x.shape[min(x.ndim - 1, 1)]], 1, widened(x).dtype) if weights is None else widened(weights)
    return where(is_counted, index_select(of_classes, 0, where(is_counted, target, 0)), 0)


def _spread(x: Tensor, per_target: Tensor) -> Tensor:
    return per_target.reshape(()) if x.ndim == 1 else per_target[:, None]


def _is_target(x: Tensor, target: Tensor, ignored: int) -> Tensor:
    axis = min(x.ndim - 1, 1)
    return along(counting(x.shape[axis]), axis, x.ndim) == _spread(x, where(target == ignored, -1, target))


@lowers("nll_loss_forward nll_loss2d_forward")
def nll_loss(x: Tensor, target: Tensor, weights: Tensor | None, reduction: int, ignored: int) -> tuple[Tensor, Tensor]:
    target = target._cast("i64")
    each = _weights(x, target, weights, ignored)
    losses = -where(_is_target(x, target, ignored), widened(x), 0).sum(min(x.ndim - 1, 1)) * each
    if reduction == _NONE and x.ndim > 1:
        return losses, full((), 0, x.dtype)
    total = each.sum()
    return losses.sum() / total if reduction == _MEAN else losses.sum(), total


@lowers("nll_loss_backward nll_loss2d_backward")
def nll_loss_backward(
    gradient: Tensor, x: Tensor, target: Tensor, weights: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    target = target._cast("i64")
    share = widened(gradient) / widened(total) if reduction == _MEAN else widened(gradient)
    return where(_is_target(x, target, ignored), _spread(x, -share * _weights(x, target, weights, ignored)), 0)
