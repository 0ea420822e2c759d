"""Compares the f32 entries of PyTorch's op_db on the device with the CPU, and prints a line of JSON for each.

Usage: op_db.py SAMPLES SHARD SHARDS [NAME...]. It connects as telegpu.connect() does.
"""

import json
import os
import sys
import warnings

import telegpu
import telegpu.torch
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

# Their values are random or undefined, so only their shapes and types are compared.
UNDEFINED = ("empty", "rand", "dropout", "bernoulli", "multinomial", "normal", "uniform", "cauchy", "exponential")
UNDEFINED += ("geometric", "rrelu", "fractional_max_pool", "resize_")
# Where elements tie, any may be the one. Outside training, a batch norm's statistics are empty only on the CPU.
FIRST_RESULT_ONLY = ("median", "nanmedian", "kthvalue", "topk", "mode", "native_batch_norm", "_native_batch_norm_legit")
# An entry gets the last of these that any of its samples has.
VERDICTS = ["untested", "shaped", "agrees", "refused"]


class Disagreement(Exception):
    pass


def moved(value, device, needs_gradient):
    if not isinstance(value, torch.Tensor):
        return device if isinstance(value, str | torch.device) and str(value) == "cpu" else value
    # The whole storage moves, since some entries reach outside their views.
    whole = (
        value.detach().as_strided([value.untyped_storage().nbytes() // value.itemsize], [1], 0).to(device, copy=True)
    )
    copy = whole.as_strided(value.shape, value.stride(), value.storage_offset()).detach()
    return copy.requires_grad_(needs_gradient and value.requires_grad)


def run(entry, sample, device, needs_gradient):
    given = tree_map(lambda value: moved(value, device, needs_gradient), (sample.input, sample.args, sample.kwargs))
    # This one takes its positions from the CPU on any device.
    arguments = sample.args if entry.name == "tensor_split" else given[1]
    results = tree_leaves(entry.op(given[0], *arguments, **given[2]))
    if not needs_gradient:
        return results[:1] if entry.name in FIRST_RESULT_ONLY else results
    inputs = [each for each in tree_leaves(given) if isinstance(each, torch.Tensor) and each.requires_grad]
    outputs = [each for each in results if isinstance(each, torch.Tensor) and each.requires_grad]
    weights = [torch.arange(each.numel()).cos().view(each.shape).to(each.device, each.dtype) for each in outputs]
    return torch.autograd.grad(outputs, inputs, weights, materialize_grads=True) if outputs else []


def drops_out(entry, sample):
    return "attention" in entry.name and any(
        type(each) is float and each for each in [*sample.args, sample.kwargs.get("dropout_p")]
    )


def compare(entry, sample, needs_gradient):
    """Returns the verdict, unless that is a disagreement."""
    try:
        expected = run(entry, sample, "cpu", needs_gradient)
    except Exception:  # noqa: BLE001 (some entries are only for other devices)
        return "untested"
    actual = [
        each.cpu() if isinstance(each, torch.Tensor) else each for each in run(entry, sample, "telegpu", needs_gradient)
    ]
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


def name_of(entry):
    return ".".join(filter(None, [entry.name, entry.variant_test_name]))


def main():
    warnings.simplefilter("ignore")
    # Some entries would otherwise go on to a card of this machine, which a forked child cannot use.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    most, shard, shards = map(int, sys.argv[1:4])
    entries = [entry for entry in op_db if torch.float32 in entry.supported_dtypes("cpu")]
    left = [entry for entry in entries if name_of(entry) in sys.argv[4:] or not sys.argv[4:]][shard::shards]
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
