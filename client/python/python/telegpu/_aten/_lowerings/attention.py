"""Attention and its gradients, each as one operation. Only the result and the dropout's key pass from one to the other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._ops import op
from ..._session import operation
from ..._tensor import Tensor
from .random import next_key
from .table import lowers


def _attributes(dropout: float, is_causal: bool, scale: float | None) -> dict[str, Any]:
    return {"dropout": float(dropout), "is_causal": is_causal} | ({} if scale is None else {"scale": scale})


@lowers("_scaled_dot_product_efficient_attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_trained: bool,
    dropout: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, None, Tensor | None, None]:
    key = next_key() if dropout else None
    return op("Attention", q, k, v, mask, key, **_attributes(dropout, is_causal, scale)), None, key, None


@lowers("_scaled_dot_product_efficient_attention_backward")
def attention_backward(
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    result: Tensor,
    sums: Tensor,
    key: Tensor,
    offset: Tensor,
    dropout: float,
    wanted: Sequence[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    if mask is not None and wanted[3]:
        return NotImplemented
    given = q, k, v, result, gradient, mask, key if dropout else None
    operands = [None if each is None else each._held for each in given]
    is_given = tuple(each is not None for each in operands)
    parsed = operation("AttentionGradient", is_given, _attributes(dropout, is_causal, scale), 3)
    return *(Tensor(q._session, held) for held in q._session.record(parsed, operands)), None
