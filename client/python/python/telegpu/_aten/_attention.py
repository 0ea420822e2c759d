"""Chooses how ``scaled_dot_product_attention`` runs. On a device that it does not know, PyTorch would spell it out."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_operators = torch.library.Library("aten", "IMPL")


def register() -> None:
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _operators.impl(aten.scaled_dot_product_attention.default, _attend, key)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    is_allowed = torch.backends.cuda.mem_efficient_sdp_enabled() and 0 <= dropout < 1
    if not (is_allowed and _fit(q, k, v, enable_gqa) and (mask is None or (not is_causal and _fits(mask, q, k)))):
        spelled_out = aten.scaled_dot_product_attention.default.decompose
        return spelled_out(q, k, v, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa)
    if k.shape[1] != q.shape[1]:
        k, v = (each.unsqueeze(2).expand(-1, -1, q.shape[1] // k.shape[1], -1, -1).flatten(1, 2) for each in (k, v))
    return aten._scaled_dot_product_efficient_attention.default(q, k, v, mask, True, dropout, is_causal, scale=scale)[0]


def _fit(q: Tensor, k: Tensor, v: Tensor, may_share_heads: bool) -> bool:
    """The other way broadcasts, and has PyTorch's own errors."""
    if not (q.ndim == k.ndim == v.ndim == 4 and q.dtype is k.dtype is v.dtype and q.is_floating_point()):
        return False
    if 0 in (*q.shape, *v.shape) or k.shape[:3] != v.shape[:3] or q.shape[::3] != k.shape[::3]:
        return False
    return bool(q.shape[1] % k.shape[1] == 0 if may_share_heads else q.shape[1] == k.shape[1])


def _fits(mask: Tensor, q: Tensor, k: Tensor) -> bool:
    scores = *q.shape[:3], k.shape[2]
    broadcasts = all(extent in (1, whole) for extent, whole in zip(mask.shape[::-1], scores[::-1], strict=False))
    has_usual_type = mask.dtype in (torch.bool, q.dtype, torch.promote_types(q.dtype, torch.float32))
    return 2 <= mask.ndim <= 4 and broadcasts and has_usual_type and not mask.requires_grad
