"""Compares the f32 entries of PyTorch's op_db on the device with PyTorch's own, and prints a line of JSON for each.

Usage: op_db.py SAMPLES SHARD SHARDS [NAME...]. It connects as telegpu.connect() does.
"""

import json
import os
import sys
import warnings

import reference
import telegpu
import telegpu.torch
import torch
from entries import ENTRIES, name_of, run

# Their values are random or undefined, so only their shapes and types are compared.
UNDEFINED = ("empty", "rand", "dropout", "bernoulli", "multinomial", "normal", "uniform", "cauchy", "exponential")
UNDEFINED += ("geometric", "rrelu", "fractional_max_pool", "resize_")
# An entry gets the last of these that any of its samples has.
VERDICTS = ["untested", "shaped", "agrees", "refused"]


class Disagreement(Exception):
    pass


def drops_out(entry, sample):
    return "attention" in entry.name and any(
        type(each) is float and each for each in [*sample.args, sample.kwargs.get("dropout_p")]
    )


def compare(entry, sample, needs_gradient):
    """Returns the verdict, unless that is a disagreement."""
    case = name_of(entry), (sample.input, sample.args, sample.kwargs), needs_gradient
    try:
        on_cpu = run("cpu", *case)
    except Exception:  # noqa: BLE001 (some entries are only for other devices)
        return "untested"
    actual = run("telegpu", *case)
    if reference.PLACE == "cpu":
        return judge(entry, sample, needs_gradient, actual, on_cpu)
    try:
        return judge(entry, sample, needs_gradient, actual, reference.on_reference(run, *case))
    except Exception as error:  # noqa: BLE001 (CUDA lacks some entries, and differs from the CPU in others)
        found = judge(entry, sample, needs_gradient, actual, on_cpu)
        print(f"only the CPU is the reference for {case[0]}: {str(error)[:100]!r}", flush=True)
        return found


def judge(entry, sample, needs_gradient, actual, expected):
    is_undefined = any(word in entry.name for word in UNDEFINED) or drops_out(entry, sample)
    if is_undefined:
        actual, expected = ([(each.shape, str(each.dtype)) for each in side] for side in (actual, expected))
        if actual != expected:
            raise Disagreement(f"{actual} against {expected}")
        return "shaped"
    floats = [each.detach() for each in expected if isinstance(each, torch.Tensor) and each.is_floating_point()]
    scale = max([float(each.nan_to_num(0, 0, 0).abs().max()) for each in floats if each.numel()], default=0)
    # The CPU's own gradients are further from those in f64.
    tolerance = 1e-4 if needs_gradient else 1e-5
    try:
        torch.testing.assert_close(
            actual, list(expected), rtol=10 * tolerance, atol=tolerance * (1 + scale), equal_nan=True
        )
    except (AssertionError, TypeError, ValueError) as error:
        raise Disagreement(f"{error} for {sample.summary()}") from None
    return "agrees" if expected else "untested"


def verdict(entry, most, needs_gradient):
    torch.manual_seed(0)
    samples = list(entry.sample_inputs("cpu", torch.float32, requires_grad=needs_gradient))
    outcome = "untested", ""
    for at in sorted({turn * len(samples) // most for turn in range(most)} if samples else []):
        try:
            found = compare(entry, samples[at], needs_gradient), ""
            outcome = max(outcome, found, key=lambda each: VERDICTS.index(each[0]))
        except Disagreement as error:
            return "wrong", str(error)
        except Exception as error:  # noqa: BLE001 (any error is a refusal, and no wrong value)
            outcome = "refused", f"{type(error).__name__}: {error}"
    return outcome


def main():
    warnings.simplefilter("ignore")
    # Some entries would otherwise go on to a card of this machine, which a forked child cannot use.
    torch.cuda.is_available = lambda: False
    torch.set_num_threads(1)
    most, shard, shards = map(int, sys.argv[1:4])
    left = [entry for name, entry in ENTRIES.items() if name in sys.argv[4:] or not sys.argv[4:]][shard::shards]
    if reference.PLACE != "cpu":
        reference.process()
    # A child works until it crashes, so a crash loses one entry.
    while left:
        reading, writing = os.pipe()
        child = os.fork()
        if child == 0:
            telegpu.torch.use(telegpu.connect())
            for entry in left:
                values = verdict(entry, most, False)
                has_gradient = entry.supports_autograd and values[0] == "agrees"
                gradients = verdict(entry, most, True) if has_gradient else ("untested", "")
                print(json.dumps({"name": name_of(entry), "values": values, "gradients": gradients}), flush=True)
                os.write(writing, b".")
            os._exit(0)
        os.close(writing)
        with open(reading, "rb") as progress:
            left = left[len(progress.read()) :]
        os.waitpid(child, 0)
        if left:
            print(json.dumps({"name": name_of(left.pop(0)), "values": ["crashed", ""], "gradients": ["untested", ""]}))
            sys.stdout.flush()


if __name__ == "__main__":
    main()
