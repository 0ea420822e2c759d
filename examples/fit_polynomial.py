"""Fits a polynomial with a small network on a telegpu server. Each step is one launch."""

import argparse

import telegpu.torch
import torch
from torch import nn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)).to("telegpu")
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)

    @telegpu.torch.capture
    def step() -> torch.Tensor:
        x = torch.rand(256, 1, device="telegpu") * 2 - 1
        loss = nn.functional.mse_loss(model(x), 4 * x**3 - 3 * x)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    for turn in range(1, steps + 1):
        loss = step()
        schedule.step()
        if turn % 100 == 0 or turn == steps:
            print(f"step {turn}: loss {loss.item():.6f}")


if __name__ == "__main__":
    main()
