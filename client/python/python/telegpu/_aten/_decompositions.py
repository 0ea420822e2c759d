"""The operators that PyTorch has only as kernels for its own devices, written with other operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._lowerings.table import F, operators

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
# These only call other operators. They need no macro, and some of them have no kernel on the meta device.
COMPOSITES: dict[Any, Callable[..., Any]] = {}


def into(table: dict[Any, Callable[..., Any]], names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update(dict.fromkeys(operators(names), function))
        return function

    return register


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@into(DECOMPOSITIONS, "_thnn_fused_lstm_cell")
def lstm_cell(
    of_input: Tensor, of_hidden: Tensor, cell: Tensor, bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The third result is what the gradient needs."""
    entry, keep, candidate, release = (_biased(of_input, bias) + _biased(of_hidden, hidden_bias)).chunk(4, 1)
    gates = entry.sigmoid(), keep.sigmoid(), candidate.tanh(), release.sigmoid()
    new_cell = gates[1] * cell + gates[0] * gates[2]
    return gates[3] * new_cell.tanh(), new_cell, torch.cat(gates, 1)


@into(DECOMPOSITIONS, "_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(
    of_hidden: Tensor | None, of_cell: Tensor | None, cell: Tensor, new_cell: Tensor, gates: Tensor, has_bias: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    entry, keep, candidate, release = gates.chunk(4, 1)
    squashed = new_cell.tanh()
    of_hidden = torch.zeros_like(cell) if of_hidden is None else of_hidden
    total = _biased(of_hidden * release * (1 - squashed * squashed), of_cell)
    parts = [
        total * candidate * entry * (1 - entry),
        total * cell * keep * (1 - keep),
        total * entry * (1 - candidate * candidate),
        of_hidden * squashed * release * (1 - release),
    ]
    of_gates = torch.cat(parts, 1)
    return of_gates, total * keep, of_gates.sum(0) if has_bias else None


@into(COMPOSITES, "_thnn_fused_gru_cell")
def gru_cell(
    of_input: Tensor, of_hidden: Tensor, hidden: Tensor, bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    inputs = _biased(of_input, bias).chunk(3, 1)
    hiddens = _biased(of_hidden, hidden_bias).chunk(3, 1)
    reset = (inputs[0] + hiddens[0]).sigmoid()
    keep = (inputs[1] + hiddens[1]).sigmoid()
    candidate = (inputs[2] + reset * hiddens[2]).tanh()
    return candidate + keep * (hidden - candidate), torch.cat([reset, keep, candidate, hidden, hiddens[2]], 1)


@into(COMPOSITES, "_thnn_fused_gru_cell_backward")
def gru_cell_backward(gradient: Tensor, saved: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    reset, keep, candidate, hidden, recurrent = saved.chunk(5, 1)
    of_candidate = gradient * (1 - keep) * (1 - candidate * candidate)
    shared = [of_candidate * recurrent * reset * (1 - reset), gradient * (hidden - candidate) * keep * (1 - keep)]
    of_gates = torch.cat([*shared, of_candidate], 1), torch.cat([*shared, of_candidate * reset], 1)
    return *of_gates, gradient * keep, *(each.sum(0) if has_bias else None for each in of_gates)


@into(DECOMPOSITIONS, "_amp_foreach_non_finite_check_and_unscale_")
def unscale(gradients: Sequence[Tensor], found: Tensor, factor: Tensor) -> None:
    for gradient in gradients:
        found.masked_fill_(~gradient.isfinite().all(), 1)
        gradient.mul_(factor.reshape(()))


@into(COMPOSITES, "_amp_update_scale_")
def update_scale(scale: Tensor, streak: Tensor, found: Tensor, growth: float, backoff: float, interval: int) -> Tensor:
    has_overflowed = found.reshape(()) != 0
    is_due = streak + 1 == interval
    grown = torch.where(is_due & (scale * growth).isfinite(), scale * growth, scale)
    streak.copy_(torch.where(has_overflowed | is_due, 0, streak + 1))
    return scale.copy_(torch.where(has_overflowed, scale * backoff, grown))


@into(DECOMPOSITIONS, "hardshrink_backward")
def hardshrink_backward(gradient: Tensor, x: Tensor, limit: float) -> Tensor:
    return torch.where(x.abs() <= limit, 0, gradient)


@into(DECOMPOSITIONS, "_weight_norm_interface_backward")
def weight_norm_backward(gradient: Tensor, v: Tensor, gain: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    others = [axis for axis in range(v.ndim) if axis != dim]
    along = (gradient * v).sum(others, keepdim=True) if others else gradient * v
    return gain / norms * (gradient - v * along / (norms * norms)), along / norms


@into(COMPOSITES, "_pdist_forward")
def pdist(x: Tensor, order: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1, device="cpu")
    return torch.linalg.vector_norm(x[first] - x[second], order, -1).reshape(-1)


@into(COMPOSITES, "embedding_renorm_")
def embedding_renorm(table: Tensor, index: Tensor, most: float, order: float) -> Tensor:
    rows = table[index]
    norms = torch.linalg.vector_norm(rows, order, -1, keepdim=True)
    return table.index_put_([index], torch.where(norms > most, rows * (most / (norms + 1e-7)), rows))


@into(DECOMPOSITIONS, "_cdist_forward")
def cdist(a: Tensor, b: Tensor, order: float, mode: int | None) -> Tensor:
    differences = a[..., None, :] - b[..., None, :, :]
    return torch.linalg.vector_norm(differences, order, -1) if differences.numel() else differences.sum(-1)


into(COMPOSITES, "searchsorted.Scalar")(
    lambda bounds, x, **options: torch.searchsorted(bounds, torch.tensor(x, device=bounds.device), **options)
)
