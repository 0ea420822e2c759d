"""``torch.autocast("telegpu")``, which converts the same operators as it does for CUDA."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ._device import DEVICE
from ._lowerings.table import operators

_IN_16_BITS = """
    _convolution convolution conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm
    baddbmm bmm linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell scaled_dot_product_attention
"""
_IN_F32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar pow.Tensor_Tensor
    pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm cosine_similarity poisson_nll_loss
    cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss
    margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
    binary_cross_entropy binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm sum sum.dim_IntList norm.Scalar
    norm.ScalarOpt_dim
"""
_IN_THE_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"

_CONVERTED_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
_operators = torch.library.Library("aten", "IMPL")
_all_namespaces = torch.library.Library("_", "IMPL")


def register() -> None:
    _all_namespaces.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, choose in [(_IN_16_BITS, _narrow), (_IN_F32, _single), (_IN_THE_WIDEST, _widest)]:
        for op in operators(names):
            _operators.impl(op, functools.partial(_converting, op, choose), "AutocastPrivateUse1")


def _narrow(args: tuple[Any, ...]) -> torch.dtype:
    return torch.get_autocast_dtype(DEVICE.type)


def _single(args: tuple[Any, ...]) -> torch.dtype:
    return torch.float32


def _widest(args: tuple[Any, ...]) -> torch.dtype:
    return torch.float32 if any(_is_eligible(each) and each.dtype is torch.float32 for each in args) else _narrow(args)


def _is_eligible(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _CONVERTED_TYPES and value.device == DEVICE


def _converted(value: Any, dtype: torch.dtype) -> Any:
    if type(value) is list:
        return [_converted(item, dtype) for item in value] if value and type(value[0]) is not int else value
    return value.to(dtype) if _is_eligible(value) and value.dtype is not dtype else value


def _converting(op: Any, choose: Callable[[tuple[Any, ...]], torch.dtype], /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        dtype = choose(args)
        return op(*[_converted(each, dtype) for each in args], **kwargs)
