"""PyTorch modules on the device, each as a frozen graph function."""

from __future__ import annotations

import importlib.util
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import _autograd, _dtypes, _trees
from ._arguments import Kept
from ._arrays import is_torch
from ._cache import Cache
from ._errors import GraphError, RequestError, UnsupportedError
from ._function import Function
from ._inspection import Inspection
from ._session import Session, refuse_while_tracing
from ._snapshot import Snapshot, facts_of
from ._tensor import Tensor, is_array

_CACHED_FORMS = 16
_PRECISIONS = {"f32": None, "f16": "float16", "bf16": "bfloat16"}


class _Form(NamedTuple):
    """One way to call the module. The function has a graph for each set of the arrays' types and shapes."""

    arguments: Snapshot
    """The arguments' structure, and those of them that are not arrays."""
    function: Function[Any]


class Module:
    """A ``torch.nn.Module`` that runs on the device, from `Client.module`. Call it as you would call that.

    Results are tensors on the device if an argument is one, and else of the arguments' kind. The device computes no
    gradients, so ``backward()`` raises if it reaches one.
    """

    def __init__(self, current_session: Callable[[], Session], module: Any, precision: Any, frozen: bool) -> None:
        if not importlib.util.find_spec("torch"):
            raise UnsupportedError("running a module needs PyTorch; run pip install 'telegpu[torch]'")
        import torch

        if not isinstance(module, torch.nn.Module):
            raise GraphError(f"a {type(module).__name__} is no torch.nn.Module; for an ONNX model, use load()")
        name = _dtypes.name_of(precision or "f32")
        if name not in _PRECISIONS:
            raise RequestError(f"a module cannot run in {name}; give the precision f16 or bf16")
        self._current_session = current_session
        # What `torch.compile` has wrapped around a module is of no use here.
        self._module = getattr(module, "_orig_mod", module)
        self._precision = getattr(torch, _PRECISIONS[name] or "", None)
        self._is_frozen = frozen
        self._forms: Cache[_Form] = Cache(_CACHED_FORMS)
        self._session = current_session()
        self.refresh()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The first call with these shapes runs the module's Python, to record it. So does the first after a change."""
        function, arrays, sources = self._prepare(args, kwargs)
        weights = _autograd.tracked(sources)
        build_result, outputs = function(*arrays)
        return build_result.value(_depending(output, weights) for output in outputs)

    def inspect(self, /, *args: Any, **kwargs: Any) -> Inspection:
        """Describes the graph for these arguments."""
        function, arrays, _ = self._prepare(args, kwargs)
        return function.inspect(*arrays)

    def refresh(self) -> None:
        """Makes the next call upload and record the module again, as a frozen one needs after a change."""
        self._forms.clear()
        self._snapshot: Snapshot | None = None
        # These are all the tensors that the module leads to, since a buffer or a global may require a gradient too.
        self._tensors: list[Any] | None = None
        self._on_device: tuple[Any, Any] | None = None

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Function[Any], list[Any], list[Any]]:
        """Gives the function, its arguments, and the other tensors that the result may depend on."""
        refuse_while_tracing("call a module")
        _refuse_global_hooks()
        if self._session is not self._current_session():
            self._session = self._current_session()
            self.refresh()
        tensors = self._take_in_changes()
        tree, leaves = _trees.flatten((args, kwargs), is_array)
        # An array that is passed twice is one input, since a module may ask whether two arguments are the same.
        arrays = {id(leaf): leaf for leaf in leaves}
        positions = dict(zip(arrays, itertools.count()))
        places = tuple([positions[id(leaf)] for leaf in leaves])
        facts = facts_of((tree, places))
        others = list(filter(is_torch, facts))
        fitting = (entry for entry in self._forms.items() if entry[1].arguments.matches(facts))
        key, form = next(fitting, (object(), None))
        form = self._forms.put(key, form or _Form(Snapshot(facts), self._function(tree, places, tensors, others)))
        return form.function, list(arrays.values()), [*tensors, *others]

    def _take_in_changes(self) -> list[Any]:
        """Drops the graphs if the module has changed, and gives its tensors."""
        if self._is_frozen and self._tensors is not None:
            return self._tensors
        facts = facts_of(self._module)
        if not self._is_frozen and (self._snapshot is None or not self._snapshot.matches(facts)):
            # The old copy of the weights goes first, so that two are never held together.
            self.refresh()
            self._snapshot = Snapshot(facts)
        self._tensors = list(filter(is_torch, facts))
        return self._tensors

    def _function(
        self, tree: _trees.Tree, places: Sequence[int], tensors: list[Any], in_arguments: list[Any]
    ) -> Function[Any]:
        from ._aten import _device, _modules

        # The function must not refer to this object, or its weights would outlive it until the next collection.
        module = self._module
        precision = self._precision
        session = self._session
        if self._on_device is None:
            self._on_device = _device.Device(session, checks_overflow=bool(precision)), _modules.Weights(tensors)
        device, shared = self._on_device
        weights = [shared, _modules.Weights(in_arguments)]

        def arguments(stand_ins: list[Any]) -> Any:
            return _trees.unflatten(tree, (stand_ins[place] for place in places))

        def record(*inputs: Tensor) -> tuple[Kept, list[Tensor]]:
            _refuse_layers(module)
            build_result, outputs = _modules.trace(device, module, arguments, inputs, weights, precision)
            return Kept(build_result), outputs

        return Function(record, lambda: session, frozen=True)


def _depending(output: Any, weights: list[Any]) -> Any:
    """Notes that an output was computed from weights that require a gradient."""
    if isinstance(output, Tensor):
        output._has_gradient |= bool(weights)
    return _autograd.guard(output, [output, *weights]) if weights and is_torch(output) else output


def _refuse_global_hooks() -> None:
    """No comparison of the module would show that such a hook has come or gone."""
    from torch.nn.modules import module

    if module._global_forward_hooks or module._global_forward_pre_hooks:
        raise GraphError(
            "a forward hook is registered for all modules, and a recording cannot follow it; "
            "remove it, or register it on the layers that need it"
        )


def _refuse_layers(module: Any) -> None:
    import torch

    for name, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            raise UnsupportedError("the module has TorchScript in it; pass the original, or export it and use load()")
        if any(map(torch.nn.parameter.is_lazy, layer.parameters(recurse=False))):
            raise GraphError(f"the lazy layer {name!r} has no weights yet; run the module once in PyTorch first")
        is_random = isinstance(layer, torch.nn.modules.dropout._DropoutNd) and layer.p > 0
        if layer.training and (is_random or isinstance(layer, torch.nn.modules.batchnorm._BatchNorm)):
            kind = type(layer).__name__
            raise GraphError(
                f"the {kind} {name!r} is in training mode, and module() does not train; call eval(), or use telegpu.torch"
            )
