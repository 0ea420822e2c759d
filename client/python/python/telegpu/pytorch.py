"""PyTorch modules on the device, through PyTorch's ONNX export."""

from __future__ import annotations

import importlib.util
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from . import _dtypes, _trees
from ._arrays import as_array, is_torch, to_torch
from ._cache import Cache
from .errors import GraphError, UnsupportedError
from .graphs import Graph
from .inspection import Inspection
from .tensor import Tensor, is_array

if TYPE_CHECKING:
    from .client import Client

# Each has its own copy of the weights on the device.
_CACHED_EXPORTS = 4
# The first with Gelu as one operator.
_OPSET = 20


class _Export(NamedTuple):
    graph: Graph
    structure: Any
    """PyTorch's description of the result."""
    leaves: list[Any]
    """The result's leaves, with `_OUTPUT` in place of each tensor."""


_OUTPUT = object()


class Module:
    """A ``torch.nn.Module`` that runs on the device, from `Client.module`. Call it as you would call that.

    Results have no gradient. They are tensors on the device if an argument is one, and else of the arguments' kind.
    """

    def __init__(self, client: Client, module: Any, precision: Any, dynamic_axes: Sequence[int]) -> None:
        missing = [name for name in ("torch", "onnx", "onnxscript") if not importlib.util.find_spec(name)]
        if missing:
            raise UnsupportedError(f"exporting a module needs {', '.join(missing)}; run pip install 'telegpu[torch]'")
        import torch

        if not isinstance(module, torch.nn.Module):
            raise GraphError(f"a {type(module).__name__} is no torch.nn.Module; for an ONNX model, use load()")
        self._client, self._module, self._precision = client, module, precision
        self._dynamic_axes = frozenset(dynamic_axes)
        self._exports: Cache[_Export] = Cache(_CACHED_EXPORTS)
        self.refresh()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The first call with these shapes exports the module, which takes seconds."""
        from torch.utils._pytree import tree_unflatten

        export, inputs = self._prepare(args, kwargs)
        outputs = iter(export.graph(**inputs).values())
        return tree_unflatten([next(outputs) if leaf is _OUTPUT else leaf for leaf in export.leaves], export.structure)

    def inspect(self, /, *args: Any, **kwargs: Any) -> Inspection:
        """Describes the graph for these arguments."""
        export, inputs = self._prepare(args, kwargs)
        return export.graph.inspect(inputs)

    def refresh(self) -> None:
        """Makes the next call export the module again.

        ``load_state_dict``, an optimiser's step and ``to()`` are noticed. This is for other changes, such as
        a new layer or a write through ``.data``.
        """
        self._exports.clear()
        self._weights = [*self._module.parameters(), *self._module.buffers()]
        self._state = self._fingerprint()

    def _fingerprint(self) -> tuple[object, ...]:
        marks = [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in self._weights]
        return self._client._session, self._module.training, marks

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Export, dict[str, Any]]:
        if self._fingerprint() != self._state:
            self.refresh()
        tree, leaves = _trees.flatten((args, kwargs), is_array)
        key = tree, *[(str(leaf.dtype).removeprefix("torch."), *self._extents(leaf.shape)) for leaf in leaves]
        export = self._exports.get(key) or self._exports.put(key, self._export(tree, leaves))
        inputs = {f"input_{at}": leaf for at, leaf in enumerate(leaves)}
        return export, {name: inputs[name] for name in export.graph.inputs}

    def _extents(self, shape: Sequence[int]) -> list[int | None]:
        """None where any will do. PyTorch's export takes 0 and 1 for fixed."""
        return [None if axis in self._dynamic_axes and extent > 1 else extent for axis, extent in enumerate(shape)]

    def _export(self, tree: _trees.Tree, leaves: list[Any]) -> _Export:
        import torch
        from torch.utils._pytree import tree_flatten

        _refuse_training(self._module)
        seen: list[Any] = []

        # With plain tensors in and out, the graph's inputs and outputs are in a known order.
        def forward(flat: Any, *tensors: Any) -> tuple[Any, ...]:
            args, kwargs = _trees.unflatten(tree, iter(tensors))
            results, structure = tree_flatten(flat.module(*args, **kwargs))
            seen[:] = structure, [_OUTPUT if is_torch(result) else result for result in results]
            return tuple(filter(is_torch, results))

        flat = type("Flat", (torch.nn.Module,), {"forward": forward})()
        flat.module, flat.training = self._module, False
        place = self._weights[0].device if self._weights else "cpu"
        examples = tuple(_example(leaf).to(place) for leaf in leaves)
        dynamic = tuple(
            {axis: torch.export.Dim.AUTO for axis, extent in enumerate(self._extents(each.shape)) if extent is None}
            for each in examples
        )
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "module.onnx")
            try:
                torch.onnx.export(
                    flat,
                    examples,
                    path,
                    input_names=[f"input_{at}" for at in range(len(examples))],
                    opset_version=_OPSET,
                    dynamo=True,
                    dynamic_shapes=(dynamic,) if any(dynamic) else None,
                    verbose=False,
                )
            except torch.onnx.OnnxExporterError as error:
                cause = str(error.__cause__ or error).partition("\n")[0]
                raise GraphError(f"PyTorch cannot export the module to ONNX: {cause}") from error
            try:
                graph = self._client.load(path, precision=self._precision)
            except (GraphError, UnsupportedError) as error:
                error.args = (str(error).replace(str(path), type(self._module).__name__),)
                raise
        return _Export(graph, *seen)


def _example(leaf: Any) -> Any:
    """A copy, since the export would take one tensor that is passed twice for one input."""
    if isinstance(leaf, Tensor):
        return to_torch(np.zeros(leaf.shape, _dtypes.NUMPY[leaf._held.dtype]))
    return leaf.detach().clone() if is_torch(leaf) else to_torch(as_array(leaf).copy())


def _refuse_training(module: Any) -> None:
    import torch

    for name, layer in module.named_modules():
        is_random = isinstance(layer, torch.nn.modules.dropout._DropoutNd) and layer.p > 0
        if layer.training and (is_random or isinstance(layer, torch.nn.modules.batchnorm._BatchNorm)):
            kind = type(layer).__name__
            raise GraphError(f"the {kind} {name!r} is in training mode, and telegpu does not train; call eval() first")
