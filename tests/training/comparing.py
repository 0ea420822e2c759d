"""Runs one program on the CPU and on the device."""

import torch
from torch.testing import assert_close

DEVICE = "telegpu"


def on_both(program, **tolerances):
    torch.manual_seed(0)
    expected = program("cpu")
    torch.manual_seed(0)
    assert_close(program(DEVICE), expected, check_device=False, **tolerances)
