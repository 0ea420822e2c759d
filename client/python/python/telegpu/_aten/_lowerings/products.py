"""Matrix products."""

from __future__ import annotations

from ..._tensor import Tensor
from .table import checked, lowers, widened


def product(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != b.dtype:
        raise RuntimeError(f"the factors of a product must have the same dtype, but got {a.dtype} and {b.dtype}")
    return a @ b


lowers("mm bmm dot vdot mv")(lambda a, b: checked(product(a, b)))


@lowers("addmm baddbmm addmv")
def add_product(addend: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    # A row is a bias, which joins the product. Any other addend may be a mask, whose infinities are no overflow.
    if addend.ndim == 1:
        return checked(_combined(addend, product(a, b), beta, alpha))
    return _combined(addend, checked(product(a, b)), beta, alpha)


@lowers("addbmm")
def add_products(addend: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    inner = a.shape[0] * a.shape[2]
    joined = product(a.transpose(1, 0, 2).reshape(a.shape[1], inner), b.reshape(inner, b.shape[2]))
    return _combined(addend, joined, beta, alpha)


def _combined(addend: Tensor, result: Tensor, beta: float, alpha: float) -> Tensor:
    """With a beta of 0, not even a NaN of the addend counts."""
    result = result if alpha == 1 else widened(result) * alpha
    return result if beta == 0 else result + (addend if beta == 1 else widened(addend) * beta)
