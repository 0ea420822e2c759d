"""The models of benches/targets/vision.rs, in PyTorch. The benchmark `targets` asks for one figure a line.

Each is built from its configuration with seeded weights, so nothing is downloaded.
"""

# PyTorch is not there when the types are checked.
# ruff: noqa: ANN401

import contextlib
import os
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from model_peers import replay_seconds
from peers import answer_questions, seconds_for


class Network(torch.nn.Module):  # type: ignore[misc]
    """The network `pixels` is ResNet-50 for images in u8."""

    def __init__(self, name: str) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.name = name
        self.model = build(name)
        # Seeded batch norms need the statistics of real activations, without which those would fade or overflow.
        norms = [layer for layer in self.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
        for norm in norms:
            norm.momentum = 1.0
        self.requires_grad_(False)
        if norms:
            self.train()(example(name, 4))
        self.eval()

    def forward(self, x: Any) -> Any:
        result = self.model((x.float() / 255 - 0.45) / 0.225 if self.name == "pixels" else x)
        return result if isinstance(result, torch.Tensor) else result[0]


def build(name: str) -> Any:
    # With Transformers' ViT, `torch.compile` does not get a fused attention, and takes twice as long.
    if name == "vit":
        import timm

        return timm.create_model("vit_base_patch16_224")
    if name == "whisper":
        import transformers

        small = {"d_model": 768, "encoder_layers": 12, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072}
        return transformers.WhisperModel(
            transformers.WhisperConfig(**small, decoder_layers=0, vocab_size=51865)
        ).encoder
    import torchvision

    if name == "mobilenet":
        return torchvision.models.mobilenet_v3_large()
    # As in a trained network, each block changes its input only a little. Otherwise they would magnify every rounding.
    resnet = torchvision.models.resnet50()
    for block in resnet.modules():
        if hasattr(block, "bn3"):
            torch.nn.init.constant_(block.bn3.weight, 0.1)
    return resnet


def example(name: str, batch: int) -> Any:
    if name == "pixels":
        return torch.randint(256, (batch, 3, 224, 224), dtype=torch.uint8)
    return torch.rand((batch, 80, 3000) if name == "whisper" else (batch, 3, 224, 224)) * 2 - 1


def export(name: str, path: str) -> float:
    """Writes the f32 model as ONNX, and returns the file's size."""
    options = {"input_names": ["x"], "output_names": ["y"], "external_data": False, "verbose": False}
    with contextlib.redirect_stdout(sys.stderr):
        torch.onnx.export(Network(name), (example(name, 2),), path, dynamic_shapes=[{0: "batch"}], **options)
    return os.path.getsize(path)


@cache
def on_device(name: str, batch: int) -> tuple[Any, Any]:
    network = Network(name).to("cuda", torch.float16, memory_format=torch.channels_last)
    x = example(name, batch).to("cuda", torch.float16)
    return network, x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x


@cache
def compiled(name: str, batch: int) -> Any:
    network, x = on_device(name, batch)
    forward = torch.compile(network, dynamic=False)
    return lambda: forward(x)


def prepare(name: str, batch: str) -> float:
    """Returns the seconds that compiling takes. Other processes may use the card meanwhile."""
    return seconds_for(lambda: (compiled(name, int(batch))(), torch.cuda.synchronize()))


def graphed(name: str, batch: str) -> float:
    """Returns the median seconds for one replay of the compiled model as a CUDA graph, with cuDNN's tuned algorithms."""
    torch.backends.cudnn.benchmark = True
    # PyTorch remembers cuDNN's algorithms for each thread, so a new one tunes them, now that the card is quiet.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(replay_seconds, compiled(name, int(batch)), 20).result()


def eager(name: str) -> float:
    """Returns the median seconds for a call and its wait, with one input that is already on the device."""
    network, x = on_device(name, 1)
    with torch.inference_mode():
        times = [seconds_for(lambda: (network(x), torch.cuda.synchronize())) for _ in range(150)]
    return statistics.median(times[50:])


if __name__ == "__main__":
    answer_questions([export, prepare, graphed, eager])
