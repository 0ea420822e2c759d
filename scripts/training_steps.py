"""Training steps for the benchmark's `training` part: bf16 autocast and AdamW, with each batch from host memory.

With a server's address as its argument it trains on telegpu, and without one on CUDA. One process cannot have both.
"""

# PyTorch is optional, so its types cannot be named.
# ruff: noqa: ANN401

import statistics
import sys
from typing import Any

import torch
from peers import answer_questions, seconds_for
from torch import nn

ROUNDS = 3
SECONDS_A_ROUND = 0.5
PLACE = "telegpu" if sys.argv[1:] else "cuda"


def model_and_batch(name: str) -> tuple[Any, Any, Any]:
    if name == "MLP":
        layers = nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
        return nn.Sequential(*layers), torch.randn(128, 784), torch.randint(10, [128])
    if name == "GPT-2":
        import transformers

        tokens = torch.randint(50_257, [8, 1024])
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)), tokens, tokens
    import torchvision

    if name == "ResNet-18":
        return torchvision.models.resnet18(num_classes=10), torch.randn(128, 3, 32, 32), torch.randint(10, [128])
    return torchvision.models.resnet50(), torch.randn(64, 3, 224, 224), torch.randint(1000, [64])


def seconds(name: str, way: str) -> float:
    """The time of one step."""
    torch.manual_seed(0)
    model, x, y = model_and_batch(name)
    model.to(PLACE)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4)

    def step(x: Any, y: Any) -> Any:
        optimiser.zero_grad()
        with torch.autocast(PLACE, torch.bfloat16):
            loss = model(x, labels=y).loss if name == "GPT-2" else nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimiser.step()
        return loss.detach()

    run = telegpu.torch.capture(step) if way == "captured" else step

    def steps(count: int) -> float:
        losses = [run(x.to(PLACE), y.to(PLACE)) for _ in range(count)]
        return float(losses[-1])

    first = steps(1)
    steps(5)
    count = max(round(SECONDS_A_ROUND / seconds_for(lambda: steps(4)) * 4), 3)
    result = statistics.median(seconds_for(lambda: steps(count)) for _ in range(ROUNDS)) / count
    if not steps(1) < first:
        sys.exit(f"the loss of {name} has not fallen")
    return result


if __name__ == "__main__":
    if PLACE == "telegpu":
        import telegpu.torch

        telegpu.torch.use(telegpu.connect(sys.argv[1], same_host=False))
    torch.backends.cudnn.benchmark = True
    answer_questions([seconds])
