"""A training loop runs through restarts of its server."""

import os
import signal
import socket
import subprocess
import threading
from pathlib import Path

import pytest
import telegpu
import telegpu.torch
import torch
from comparing import DEVICE
from conftest import BACKEND
from torch import nn
from torch.nn import functional

STEPS = 40


class Restarting:
    """A server with a state folder, on a port that stays reserved between its lives."""

    def __init__(self, folder):
        self.holder = socket.socket()
        self.holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.holder.bind(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.holder.getsockname()[1]}"
        self.command = [Path(os.environ["TELEGPU_BIN_DIR"]) / "telegpud", "--backend", BACKEND, "--devices", "0"]
        # Tuning would change the last bits of a result at a moment of its own choice.
        self.command += ["--listen", self.address, "--state", folder, "--no-autotune"]
        self.restarting = None
        self.start()

    def start(self):
        self.process = subprocess.Popen(self.command, stdout=subprocess.PIPE, text=True)
        assert self.process.stdout.readline().startswith("listening")

    def stop(self):
        # Unlike SIGTERM, this signal does not give the loop time to end first.
        self.process.send_signal(signal.SIGINT)
        self.process.communicate(timeout=300)
        assert self.process.returncode == 0

    def begin_restart(self):
        self.finish_restart()
        self.restarting = threading.Thread(target=lambda: (self.stop(), self.start()))
        self.restarting.start()

    def finish_restart(self):
        if self.restarting:
            self.restarting.join()


@pytest.fixture
def restarting(tmp_path):
    server = Restarting(tmp_path / "state")
    yield server
    server.finish_restart()
    server.stop()
    server.holder.close()


def train(is_captured, before_step):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1024, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 5))
    model.to(DEVICE)
    optimiser = torch.optim.AdamW(model.parameters())

    def step(x, y):
        optimiser.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        optimiser.step()

    step = telegpu.torch.capture(step) if is_captured else step
    for number in range(STEPS):
        before_step(number)
        # A batch is too large to travel inline.
        step(torch.randn(1100, 1024).to(DEVICE), torch.randint(5, (1100,)).to(DEVICE))
    return {name: value.cpu() for name, value in model.state_dict().items()}


@pytest.mark.parametrize(("is_captured", "same_host"), [(False, False), (True, True)])
def test_it_ends_with_the_same_weights_as_one_that_was_not_interrupted(restarting, is_captured, same_host):
    weights = []
    for interruptions in [(), (5, 20)]:
        with telegpu.connect(restarting.address, same_host=same_host) as gpu:
            telegpu.torch.use(gpu)
            weights.append(
                train(is_captured, lambda number, at=interruptions: number in at and restarting.begin_restart())
            )
    assert weights[0]["1.num_batches_tracked"] == STEPS
    torch.testing.assert_close(weights[1], weights[0], rtol=0, atol=0)
