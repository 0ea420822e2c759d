"""Trains a CNN on a telegpu server to tell rings from crosses and bars, in images that it draws itself.

A laptop's link is slow, so the images go to the device once, as bytes. Each batch is picked and augmented there.
"""

import argparse

import telegpu.torch
import torch
from torch import nn

SIZE = 24
MARGIN = 2
BATCH = 64


def drawn_images(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Stands for your own data set, as images of u8 and their labels."""
    labels = torch.randint(3, [count])
    rows, columns = (torch.arange(SIZE) - torch.randint(9, SIZE - 9, [2, count, 1])).abs()
    rows = rows[:, :, None]
    columns = columns[:, None, :]
    bar = (rows < 2) & (columns < 7)
    shapes = torch.stack([((rows**2 + columns**2).sqrt() - 5).abs() < 1.2, bar | ((columns < 2) & (rows < 7)), bar])
    images = shapes[labels, torch.arange(count)] * 120 + torch.randint(136, [count, SIZE, SIZE])
    return images.to(torch.uint8), labels


def block(before: int, after: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(before, after, 3, stride=2, padding=1), nn.BatchNorm2d(after), nn.ReLU())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    images, labels = (each.to("telegpu") for each in drawn_images(10_000))
    layers = block(1, 16), block(16, 32), block(32, 32), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 3)
    model = nn.Sequential(*layers).to("telegpu")
    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-3)

    @telegpu.torch.capture
    def step() -> torch.Tensor:
        picks = torch.randint(len(images), [BATCH], device="telegpu")
        # One subscript picks the images, crops each at a random place, and mirrors half of them.
        corners = torch.randint(2 * MARGIN + 1, [2, BATCH, 1], device="telegpu")
        rows, columns = corners + torch.arange(SIZE - 2 * MARGIN, device="telegpu")
        columns = torch.where(torch.rand(BATCH, 1, device="telegpu") < 0.5, columns, columns.flip(1))
        batch = images[picks[:, None, None], rows[:, :, None], columns[:, None, :]]
        with torch.autocast("telegpu", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(batch[:, None] / 255), labels[picks])
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    for turn in range(1, steps + 1):
        loss = step()
        if turn % 50 == 0:
            print(f"step {turn}: loss {loss.item():.4f}")

    unseen, truth = drawn_images(500)
    with torch.no_grad():
        guesses = model.eval()(unseen.to("telegpu")[:, None, MARGIN:-MARGIN, MARGIN:-MARGIN] / 255).argmax(1)
    print(f"accuracy {(guesses.cpu() == truth).float().mean():.3f}")


if __name__ == "__main__":
    main()
