"""Runs an entry of PyTorch's op_db on any device."""

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

# Where elements tie, any may be the one. Outside training, a batch norm's statistics are empty only on the CPU.
FIRST_RESULT_ONLY = ("median", "nanmedian", "kthvalue", "topk", "mode", "native_batch_norm", "_native_batch_norm_legit")


def name_of(entry):
    return ".".join(filter(None, [entry.name, entry.variant_test_name]))


ENTRIES = {name_of(entry): entry for entry in op_db if torch.float32 in entry.supported_dtypes("cpu")}


def moved(value, device, needs_gradient):
    if not isinstance(value, torch.Tensor):
        return device if isinstance(value, str | torch.device) and str(value) == "cpu" else value
    # The whole storage moves, since some entries reach outside their views.
    whole = (
        value.detach().as_strided([value.untyped_storage().nbytes() // value.itemsize], [1], 0).to(device, copy=True)
    )
    copy = whole.as_strided(value.shape, value.stride(), value.storage_offset()).detach()
    return copy.requires_grad_(needs_gradient and value.requires_grad)


def _run(entry, sample, device, needs_gradient):
    given = tree_map(lambda value: moved(value, device, needs_gradient), sample)
    # This one takes its positions from the CPU on any device.
    arguments = sample[1] if entry.name == "tensor_split" else given[1]
    results = tree_leaves(entry.op(given[0], *arguments, **given[2]))
    if not needs_gradient:
        return results[:1] if entry.name in FIRST_RESULT_ONLY else results
    inputs = [each for each in tree_leaves(given) if isinstance(each, torch.Tensor) and each.requires_grad]
    outputs = [each for each in results if isinstance(each, torch.Tensor) and each.requires_grad]
    weights = [torch.arange(each.numel()).cos().view(each.shape).to(each.device, each.dtype) for each in outputs]
    return torch.autograd.grad(outputs, inputs, weights, materialize_grads=True) if outputs else []


def run(device, name, sample, needs_gradient):
    """A sample has the input, the arguments and the keywords. The results come back on the CPU."""
    results = _run(ENTRIES[name], sample, device, needs_gradient)
    return [each.detach().cpu() if isinstance(each, torch.Tensor) else each for each in results]
