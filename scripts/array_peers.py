"""The array computations of benches/targets/arrays.rs, in PyTorch. The benchmark `targets` asks for one figure a line."""

# PyTorch is not there when the types are checked.
# ruff: noqa: ANN401

import json
from collections.abc import Callable
from typing import Any

import torch
from model_peers import replay_seconds
from peers import answer_questions
from torch.nn import functional

DTYPES = {"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
REPEATS = 20


def adam(*tensors: Any) -> None:
    """The `foreach` forms are what PyTorch's own optimisers use."""
    weights, gradients, firsts, seconds = (list(tensors[part::4]) for part in range(4))
    torch._foreach_lerp_(firsts, gradients, 0.1)
    torch._foreach_abs_(seconds)
    torch._foreach_mul_(seconds, 0.999)
    torch._foreach_addcmul_(seconds, gradients, gradients, 0.001)
    spreads = torch._foreach_sqrt(seconds)
    torch._foreach_add_(spreads, 1e-8)
    torch._foreach_addcdiv_(weights, firsts, spreads, -1e-3)


def rotary(x: Any, cosines: Any, sines: Any) -> Any:
    low, high = x.chunk(2, -1)
    return x * cosines + torch.cat([-high, low], -1) * sines


def standardise(x: Any) -> Any:
    variance, mean = torch.var_mean(x, 0, correction=0)
    return (x - mean) / variance.sqrt()


CASES: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "swiglu": lambda a, b: functional.silu(a) * b,
    "gelu": lambda x: functional.gelu(x),
    "wave": lambda x: x.sin() * x.exp(),
    "scale_relu": lambda x, scale, bias: (x * scale + bias).relu(),
    "adam": adam,
    "stencil": lambda x: x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1],
    "rotary": rotary,
    "transpose": lambda x: x.T.contiguous(),
    "channels_last": lambda x: x.permute(0, 2, 3, 1).contiguous(),
    "sum_all": lambda x: x.sum(),
    "sum_rows": lambda x: x.sum(1),
    "sum_columns": lambda x: x.sum(0),
    "channel_means": lambda x: x.mean((0, 2, 3)),
    "standardise": standardise,
    "distances": lambda a, b: (a - b).square().sum(2),
    "argmax": lambda x: x.argmax(1),
    "scan_rows": lambda x: x.cumsum(1),
    "scan_columns": lambda x: x.cumsum(0),
    "softmax": lambda x: x.softmax(-1),
    "layer_norm": lambda x, residual, scale, bias: functional.layer_norm(x + residual, scale.shape, scale, bias),
    "rms_norm": lambda x, scale: functional.rms_norm(x, scale.shape, scale, 1e-5),
    "lookup": lambda table, shares: functional.embedding((shares.float().abs() * 49_999).long(), table),
    "causal_attention": lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True),
    "cached_attention": lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, enable_gqa=True),
    "product": lambda a, b: a @ b,
    "gram": lambda x: x.T @ x,
}


def graphed(style: str, name: str, dtype: str, shapes: str) -> float:
    """Returns the median seconds for one replay of a CUDA graph, which is `eager` or `compiled`."""
    torch.backends.cuda.matmul.allow_tf32 = False
    # Its values are spread as telegpu's are, which matters for a lookup.
    inputs = [(torch.rand(shape, device="cuda") * 1e4).sin().to(DTYPES[dtype]) for shape in json.loads(shapes)]
    function = torch.compile(CASES[name], dynamic=False) if style == "compiled" else CASES[name]
    return replay_seconds(lambda: function(*inputs), samples=5, repeats=REPEATS)


if __name__ == "__main__":
    answer_questions([graphed])
