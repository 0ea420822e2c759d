"""PyTorch modules on the device, through PyTorch's ONNX export."""

from __future__ import annotations

import importlib.util
import tempfile
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import _autograd, _dtypes, _effects, _results, _trees
from ._arrays import as_array, is_torch, to_torch
from ._cache import Cache
from ._errors import GraphError, UnsupportedError
from ._graphs import Graph
from ._inspection import Inspection
from ._session import Session
from ._snapshot import Snapshot, facts_of
from ._tensor import Tensor, is_array

# Few exports are kept, since each has its own copy of the weights on the device.
_CACHED_EXPORTS = 4
_CACHED_SHAPES = 256
# This is the first opset with Gelu as one operator.
_OPSET = 20
# PyTorch's reasons for a failed export can go on for pages, and the error's cause has them in full.
_LONGEST_REASON = 800

Shapes = tuple[tuple[int, ...], ...]


class _Domain:
    """The arguments' shapes for which an export holds: those that meet each condition that PyTorch met in tracing."""

    def __init__(self, traced_shapes: list[Any]) -> None:
        import torch

        self._shapes: list[list[Any]] = []
        self._conditions: list[Any] = []
        self._verdicts: Cache[bool] = Cache(_CACHED_SHAPES)
        environments: set[Any] = set()
        for shape in traced_shapes:
            symbolic = {axis: size.node for axis, size in enumerate(shape) if isinstance(size, torch.SymInt)}
            # The public `expr` has the export's conclusions put in, and its conditions name the symbols without them.
            self._shapes.append([symbolic[axis]._expr if axis in symbolic else size for axis, size in enumerate(shape)])
            environments.update(node.shape_env for node in symbolic.values())
        for environment in environments:
            self._conditions += _conditions_of(environment)

    def includes(self, shapes: Shapes) -> bool:
        verdict = self._verdicts.get(shapes)
        return self._verdicts.put(shapes, self._evaluate(shapes)) if verdict is None else verdict

    def _evaluate(self, shapes: Shapes) -> bool:
        import sympy

        extents: dict[Any, Any] = {}
        for traced, given in zip(self._shapes, shapes, strict=True):
            for size, extent in zip(traced, given, strict=True):
                if isinstance(size, sympy.Symbol):
                    size = extents.setdefault(size, sympy.Integer(extent))
                if size != extent:
                    return False
        # A condition on other symbols is about the tensors' values, and not their shapes.
        decidable = (condition for condition in self._conditions if condition.free_symbols <= extents.keys())
        return all(condition.xreplace(extents) for condition in decidable)


def _conditions_of(environment: Any) -> list[Any]:
    """PyTorch keeps what it has assumed in several places, and drops a guard once it has turned it into a range."""
    import sympy

    conditions = [guard.expr for guard in environment.guards]
    conditions += [each.expr for some in environment.deferred_runtime_asserts.values() for each in some]
    conditions += [sympy.Eq(symbol, value) for symbol, value in environment.replacements.items()]
    conditions += [sympy.Eq(remainder, 0) for remainder in environment.divisible]
    for symbol, bounds in environment.var_to_range.items():
        if bounds.is_int:
            conditions += [symbol >= bounds.lower, symbol <= bounds.upper]
    return conditions


class _Export(NamedTuple):
    graph: Graph
    signature: Any
    """The arrays' types, and their extents that are not dynamic, and whether gradients are enabled."""
    arguments: Snapshot
    """The arguments' structure, and those of them that are not arrays."""
    domain: _Domain
    build_result: _results.Builder


class Module:
    """A ``torch.nn.Module`` that runs on the device, from `Client.module`. Call it as you would call that.

    Results are tensors on the device if an argument is one, and else of the arguments' kind. The device computes no
    gradients, so ``backward()`` raises if it reaches one.
    """

    def __init__(
        self,
        current_session: Callable[[], Session],
        load: Callable[..., Graph],
        module: Any,
        precision: Any,
        dynamic_axes: Sequence[int],
        frozen: bool,
    ) -> None:
        missing = [name for name in ("torch", "onnx", "onnxscript") if not importlib.util.find_spec(name)]
        if missing:
            raise UnsupportedError(f"exporting a module needs {', '.join(missing)}; run pip install 'telegpu[torch]'")
        import torch

        if not isinstance(module, torch.nn.Module):
            raise GraphError(f"a {type(module).__name__} is no torch.nn.Module; for an ONNX model, use load()")
        self._current_session = current_session
        self._load = load
        self._module = module
        self._precision = precision
        self._dynamic_axes = frozenset(dynamic_axes)
        self._is_frozen = frozen
        self._exports: Cache[_Export] = Cache(_CACHED_EXPORTS)
        self._session = current_session()
        self._snapshot: Snapshot | None = None
        # These are all the tensors that the module leads to, since a buffer or a global may require a gradient too.
        self._weights: list[Any] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The first call with these shapes exports the module, which takes seconds. So does the first after a change."""
        export, inputs, sources = self._prepare(args, kwargs)
        weights = _autograd.tracked(sources)
        return export.build_result(_depending(output, weights) for output in export.graph(**inputs).values())

    def inspect(self, /, *args: Any, **kwargs: Any) -> Inspection:
        """Describes the graph for these arguments."""
        export, inputs, _ = self._prepare(args, kwargs)
        return export.graph.inspect(inputs)

    def refresh(self) -> None:
        """Makes the next call export the module again, as a frozen one needs after a change."""
        self._exports.clear()
        self._snapshot = None
        self._weights = None

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Export, dict[str, Any], list[Any]]:
        """The export, its inputs, and the other tensors that the result may depend on."""
        _refuse_global_hooks()
        if self._session is not self._current_session():
            self._session = self._current_session()
            self.refresh()
        weights = self._take_in_changes()
        tree, leaves = _trees.flatten((args, kwargs), is_array)
        arguments = facts_of(tree)
        export = self._find_or_export(tree, arguments, leaves)
        inputs = {f"input_{at}": leaf for at, leaf in enumerate(leaves)}
        return export, {name: inputs[name] for name in export.graph.inputs}, [*weights, *filter(is_torch, arguments)]

    def _take_in_changes(self) -> list[Any]:
        """Drops the exports if the module has changed, and gives its tensors."""
        if self._is_frozen and self._weights is not None:
            return self._weights
        facts = facts_of(self._module)
        if not self._is_frozen and (self._snapshot is None or not self._snapshot.matches(facts)):
            # The old copy of the weights goes first, so that two are never held together.
            self.refresh()
            self._snapshot = Snapshot(facts)
        self._weights = list(filter(is_torch, facts))
        return self._weights

    def _find_or_export(self, tree: _trees.Tree, arguments: list[Any], leaves: list[Any]) -> _Export:
        kinds = [(_dtypes.given_name(leaf), *self._extents(leaf.shape)) for leaf in leaves]
        # A module may branch on `torch.is_grad_enabled()`.
        signature = kinds, _autograd.is_disabled()
        shapes = tuple(tuple(leaf.shape) for leaf in leaves)
        for key, export in self._exports.items():
            if export.signature == signature and export.arguments.matches(arguments) and export.domain.includes(shapes):
                return self._exports.put(key, export)
        return self._exports.put(object(), self._export(signature, tree, leaves))

    def _extents(self, shape: Sequence[int]) -> list[int | None]:
        """Gives the extents, with None where any will do. PyTorch's export takes 0 and 1 for fixed."""
        dynamic = {axis + len(shape) if axis < 0 else axis for axis in self._dynamic_axes}
        return [None if axis in dynamic and extent > 1 else extent for axis, extent in enumerate(shape)]

    def _export(self, signature: Any, tree: _trees.Tree, leaves: list[Any]) -> _Export:
        import torch

        _refuse_training(self._module)
        arguments = Snapshot(facts_of(tree))
        seen: list[Any] = []

        # With plain tensors in and out, the graph's inputs and outputs are in a known order.
        def forward(flat: Any, *tensors: Any) -> tuple[Any, ...]:
            args, kwargs = _trees.unflatten(tree, iter(tensors))
            outputs: list[Any] = []
            with _effects.refused((self._module, args, kwargs)):
                build_result = _results.take_apart(flat.module(*args, **kwargs), outputs)
            seen[:] = [tensor.shape for tensor in tensors], build_result
            return tuple(outputs)

        flat = type("Flat", (torch.nn.Module,), {"forward": forward})()
        flat.module = self._module
        flat.training = False
        weights = [*self._module.parameters(), *self._module.buffers()]
        place = weights[0].device if weights else "cpu"
        examples = tuple(_example(leaf).to(place) for leaf in leaves)
        dynamic = tuple(
            {axis: torch.export.Dim.AUTO for axis, extent in enumerate(self._extents(each.shape)) if extent is None}
            for each in examples
        )
        registered = set(map(id, weights))
        reached = filter(is_torch, facts_of((self._module, tree)))
        others = [tensor for tensor in reached if id(tensor) not in registered]
        with _effects.writes_undone(others), tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "module.onnx")
            try:
                program = torch.onnx.export(
                    flat,
                    examples,
                    input_names=[f"input_{at}" for at in range(len(examples))],
                    opset_version=_OPSET,
                    dynamo=True,
                    dynamic_shapes=(dynamic,) if any(dynamic) else None,
                    verbose=False,
                )
            except torch.onnx.OnnxExporterError as error:
                if isinstance(error.__cause__, GraphError):
                    raise error.__cause__ from None
                reason = textwrap.shorten(str(error.__cause__ or error), _LONGEST_REASON)
                raise GraphError(f"PyTorch cannot export the module to ONNX: {reason}") from error
            _refuse_state(program)
            program.save(path, external_data=True)
            try:
                graph = self._load(path, precision=self._precision)
            except (GraphError, UnsupportedError) as error:
                error.args = (str(error).replace(str(path), type(self._module).__name__),)
                raise
        traced_shapes, build_result = seen
        return _Export(graph, signature, arguments, _Domain(traced_shapes), build_result)


def _depending(output: Any, weights: list[Any]) -> Any:
    """Notes that an output was computed from weights that require a gradient."""
    if isinstance(output, Tensor):
        output._has_gradient |= bool(weights)
    return _autograd.guard(output, [output, *weights]) if weights and is_torch(output) else output


def _refuse_state(program: Any) -> None:
    signature = program.exported_program.graph_signature
    for name in [*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()]:
        raise _effects.changes_state(f"its own {name.removeprefix('module.')!r}")
    if signature.user_inputs_to_mutate:
        raise GraphError(
            "the module writes to an argument in place, and the device would not change the caller's tensor; "
            "clone() the argument in forward, or use the operation's form that is not in place"
        )


def _refuse_global_hooks() -> None:
    """Global hooks would also run for the modules that the exporter puts around this one."""
    from torch.nn.modules import module

    if module._global_forward_hooks or module._global_forward_pre_hooks:
        raise GraphError(
            "a forward hook is registered for all modules, and the export cannot follow it; "
            "remove it, or register it on the layers that need it"
        )


def _example(leaf: Any) -> Any:
    """Copies an argument, since the export would take one tensor that is passed twice for one input."""
    import torch

    if isinstance(leaf, Tensor):
        return to_torch(np.zeros(leaf.shape, _dtypes.NUMPY[leaf._held.dtype]))
    if is_torch(leaf):
        return leaf.detach().clone()
    example = to_torch(as_array(leaf).copy())
    # The module must see the type that was given, since its arithmetic may differ in a wider one.
    return example.to(getattr(torch, leaf.dtype.name))


def _refuse_training(module: Any) -> None:
    import torch

    for name, layer in module.named_modules():
        is_random = isinstance(layer, torch.nn.modules.dropout._DropoutNd) and layer.p > 0
        if layer.training and (is_random or isinstance(layer, torch.nn.modules.batchnorm._BatchNorm)):
            kind = type(layer).__name__
            raise GraphError(
                f"the {kind} {name!r} is in training mode, and module() does not train; call eval(), or use telegpu.torch"
            )
