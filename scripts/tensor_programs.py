"""Plain array programs for the benchmark's `tensors` part. Each runs unchanged on telegpu, CuPy and PyTorch."""

# The libraries' arrays have no type in common.
# ruff: noqa: ANN401

import statistics
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from peers import answer_questions, seconds_for

ROUNDS = 5
STEPS = 2000


class Library(NamedTuple):
    upload: Callable[[Any], Any]
    functions: Any
    erf: Callable[[Any], Any]


# It gives one number that depends on all of its work, so reading that waits for the device.
Program = Callable[[], Any]


@cache
def library(name: str) -> Library:
    if name == "cupy":
        import cupy
        from cupyx.scipy.special import erf

        return Library(cupy.asarray, cupy, erf)
    if name == "torch":
        import torch

        return Library(lambda array: torch.from_numpy(array).cuda(), torch, torch.erf)
    import telegpu

    return Library(telegpu.connect(sys.argv[1], same_host=False).tensor, telegpu, telegpu.erf)


def uniform(on: Library, low: float, high: float, shape: tuple[int, ...], dtype: str) -> Any:
    return on.upload(np.random.default_rng([*shape, int(high * 100)]).uniform(low, high, shape).astype(dtype))


def heat(on: Library, size: int, dtype: str) -> Program:
    start = uniform(on, 0, 1, (size, size), dtype)

    def run() -> Any:
        u = start.copy()
        for _ in range(500):
            u[1:-1, 1:-1] += 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
        return (u * u).mean()

    return run


def k_means(on: Library, size: int, dtype: str) -> Program:
    points = uniform(on, 0, 1, (size, 16), dtype)
    clusters = on.upload(np.arange(32))

    def run() -> Any:
        centres = points[: len(clusters)]
        for _ in range(30):
            distances = ((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=2)
            members = (distances.argmin(axis=1)[:, None] == clusters).astype(dtype)
            centres = members.T @ points / on.functions.maximum(members.sum(axis=0), 1)[:, None]
        return distances.min(axis=1).mean()

    return run


def black_scholes(on: Library, size: int, dtype: str) -> Program:
    price = uniform(on, 5, 30, (size,), dtype)
    strike = uniform(on, 1, 100, (size,), dtype)
    years = uniform(on, 0.25, 10, (size,), dtype)

    def normal(x: Any) -> Any:
        return 0.5 * (1 + on.erf(x / 2**0.5))

    def run() -> Any:
        total: Any = 0
        for turn in range(50):
            rate = 0.02 + 0.001 * turn
            spread = 0.3 * on.functions.sqrt(years)
            upper = (on.functions.log(price / strike) + (rate + 0.5 * 0.3**2) * years) / spread
            discounted = strike * on.functions.exp(-rate * years)
            call = price * normal(upper) - discounted * normal(upper - spread)
            put = call - price + discounted
            total = total + call.mean() + put.mean()
        return total

    return run


def additions(on: Library, size: int, dtype: str) -> Program:
    start = uniform(on, 0, 1, (size,), dtype)

    def run() -> Any:
        x = start
        for _ in range(STEPS):
            x = x + start
        return x.mean()

    return run


def layers(on: Library, size: int, dtype: str) -> Program:
    weights = uniform(on, 0, 0.05, (size, size), dtype)

    def run() -> Any:
        x = weights
        for _ in range(STEPS // 2):
            x = on.functions.tanh(x @ weights)
        return x.mean()

    return run


PROGRAMS = {program.__name__: program for program in (heat, k_means, black_scholes, additions, layers)}


@cache
def prepared(name: str, program: str, size: str, dtype: str) -> Program:
    return PROGRAMS[program](library(name), int(size), dtype)


def result(*case: str) -> float:
    return float(prepared(*case)())


def first_seconds(*case: str) -> float:
    """The first run, which compiles."""
    prepared(*case)
    return seconds_for(lambda: result(*case))


def seconds(*case: str) -> float:
    return statistics.median(seconds_for(lambda: result(*case)) for _ in range(ROUNDS))


if __name__ == "__main__":
    answer_questions([result, first_seconds, seconds])
