"""PyTorch's basic operators, written with `telegpu.Tensor`. PyTorch's own decompositions build the others from them."""

from . import (  # noqa: F401
    attention,
    convolution,
    elementwise,
    indexing,
    losses,
    optimisers,
    pooling,
    products,
    random,
    reductions,
    resampling,
    special,
)
from .table import LOWERINGS, Lowering, conformed, on_meta

__all__ = ["LOWERINGS", "Lowering", "conformed", "on_meta"]
