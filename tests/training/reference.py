"""Runs a function on PyTorch's own device: the CPU, or CUDA when the tests run on a GPU.

CUDA gets a process of its own, since the device "telegpu" takes its place as the accelerator. So the function's
module must not import telegpu.torch.
"""

import functools
import os
import pickle
import subprocess
import sys

import torch

PLACE = os.environ.get("TELEGPU_TEST_BACKEND", "cpu")


@functools.cache
def process():
    return subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def on_reference(function, *args):
    """Calls the function with the device's name and the arguments. It must give its results on the CPU."""
    if PLACE == "cpu":
        return function(PLACE, *args)
    other = process()
    other.stdin.write(pickle.dumps((function, args)))
    other.stdin.flush()
    result, error = pickle.load(other.stdout)
    if error is not None:
        raise RuntimeError(error)
    return result


def serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    torch.backends.cudnn.allow_tf32 = False
    while sys.stdin.buffer.peek(1):
        function, args = pickle.load(sys.stdin.buffer)
        try:
            answer = pickle.dumps((function(PLACE, *args), None))
        except Exception as error:  # noqa: BLE001 (the caller raises it)
            answer = pickle.dumps((None, repr(error)))
        answers.write(answer)
        answers.flush()


if __name__ == "__main__":
    serve()
