"""The encoders of benches/targets/encoders.rs, in PyTorch. The benchmark `targets` asks for one figure a line.

Each is built from its configuration with seeded weights, so nothing is downloaded.
"""

# PyTorch is not there when the types are checked.
# ruff: noqa: ANN401

import contextlib
import os
import sys
from functools import cache
from typing import Any

import torch
from model_peers import replay_seconds
from peers import answer_questions, seconds_for

INPUTS = ["input_ids", "attention_mask"]
# BERT's defaults are BERT-base. The other has four layers of the shape of Qwen3-0.6B's.
CONFIGS: dict[str, dict[str, Any]] = {
    "bert": {},
    "qwen3": {
        "num_hidden_layers": 4,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 32000,
        "use_cache": False,
    },
}


class Encoder(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, name: str) -> None:
        from transformers import AutoConfig, AutoModel

        super().__init__()
        torch.manual_seed(0)
        self.model = AutoModel.from_config(AutoConfig.for_model(name, **CONFIGS[name]))
        self.eval().requires_grad_(False)

    def forward(self, input_ids: Any, attention_mask: Any) -> Any:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


@cache
def on_device(name: str, style: str) -> Any:
    encoder = Encoder(name).to("cuda", torch.float16)
    return torch.compile(encoder, dynamic=False) if style == "compiled" else encoder


def tokens(batch: int, length: int, device: str) -> tuple[Any, Any]:
    ids = torch.randint(1000, 30000, (batch, length), device=device)
    return ids, torch.ones_like(ids)


def export(name: str, path: str) -> float:
    """Writes the f32 model as ONNX, and returns the file's size."""
    shapes = {each: {0: "batch", 1: "sequence"} for each in INPUTS}
    options = {"output_names": ["hidden"], "external_data": False, "verbose": False}
    with contextlib.redirect_stdout(sys.stderr):
        torch.onnx.export(Encoder(name), tokens(2, 16, "cpu"), path, dynamic_shapes=shapes, **options)
    return os.path.getsize(path)


def cold_start(name: str, batch: str, length: str, cache_folder: str) -> float:
    """Returns the seconds that the first call of the compiled model takes, with that folder as PyTorch's cache."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache_folder
    encoder = on_device(name, "compiled")
    inputs = tokens(int(batch), int(length), "cuda")
    return seconds_for(lambda: (encoder(*inputs), torch.cuda.synchronize()))


def graphed(style: str, name: str, batch: str, length: str) -> float:
    """Returns the median seconds for one replay of a CUDA graph in f16, which is `eager` or `compiled`."""
    encoder = on_device(name, style)
    inputs = tokens(int(batch), int(length), "cuda")
    return replay_seconds(lambda: encoder(*inputs), samples=30)


if __name__ == "__main__":
    answer_questions([export, cold_start, graphed])
