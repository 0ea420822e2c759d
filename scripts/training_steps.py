"""Training steps for the benchmark: bf16 autocast and AdamW, with each batch from host memory.

Its argument is the device, "telegpu" or "cuda". One process cannot have both.
"""

# PyTorch is optional, so its types cannot be named.
# ruff: noqa: ANN401

import gc
import statistics
import sys
import time
from typing import Any

import torch
from peers import answer_questions, seconds_for
from torch import nn

ROUNDS = 3
SECONDS_A_ROUND = 0.5
WARM_UP_SECONDS = 2
STEPS_BETWEEN_READS = 50
PLACE = sys.argv[1]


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


class Training:
    def __init__(self, name: str, way: str) -> None:
        torch.manual_seed(0)
        self.name = name
        model, self.x, self.y = model_and_batch(name)
        model.to(PLACE)
        self.optimiser = torch.optim.AdamW(model.parameters(), 1e-4)
        backend = "telegpu" if PLACE == "telegpu" else "inductor"
        self.model = torch.compile(model, backend=backend) if way == "compiled" else model
        self.run = telegpu.torch.capture(self.step) if way == "captured" else self.step
        self.first_loss = self.steps(1)

    def step(self, x: Any, y: Any) -> Any:
        self.optimiser.zero_grad()
        with torch.autocast(PLACE, torch.bfloat16):
            is_from_hub = self.name == "GPT-2"
            loss = self.model(x, labels=y).loss if is_from_hub else nn.functional.cross_entropy(self.model(x), y)
        loss.backward()
        self.optimiser.step()
        return loss.detach()

    def steps(self, count: int) -> float:
        for number in range(1, count + 1):
            loss = self.run(self.x.to(PLACE), self.y.to(PLACE))
            if number % STEPS_BETWEEN_READS == 0 or number == count:
                latest = float(loss)
        return latest


trainings: list[Training] = []


def use(address: str, token: str | None = None) -> float:
    trainings.clear()
    telegpu.torch.use(telegpu.connect(address, token=token, same_host=False))
    return 0


def prepare(name: str, way: str) -> float:
    """Takes the steps that compile and tune, and gives the seconds until the first has ended."""
    trainings.clear()
    gc.collect()
    first = seconds_for(lambda: trainings.append(Training(name, way)))
    trainings[0].steps(5)
    rate(WARM_UP_SECONDS)
    if PLACE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    return first


def seconds(least_steps: str = "3") -> float:
    """The time of one step."""
    steps = trainings[0].steps
    count = max(round(SECONDS_A_ROUND / seconds_for(lambda: steps(4)) * 4), int(least_steps))
    result = statistics.median(seconds_for(lambda: steps(count)) for _ in range(ROUNDS)) / count
    if not steps(1) < trainings[0].first_loss:
        sys.exit(f"the loss of {trainings[0].name} has not fallen")
    return result


def rate(duration: str | float) -> float:
    """The steps a second, over about that many seconds."""
    start = time.perf_counter()
    count = 0
    while time.perf_counter() - start < float(duration):
        trainings[0].steps(STEPS_BETWEEN_READS // 2)
        count += STEPS_BETWEEN_READS // 2
    return count / (time.perf_counter() - start)


def peak_bytes() -> float:
    """The most that CUDA's tensors have taken since `prepare`."""
    return float(torch.cuda.max_memory_allocated())


if __name__ == "__main__":
    if PLACE == "telegpu":
        import telegpu.torch
    torch.backends.cudnn.benchmark = True
    answer_questions([use, prepare, seconds, rate, peak_bytes])
