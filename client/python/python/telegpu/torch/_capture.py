"""A whole training step as one launch, without running its Python again."""

from __future__ import annotations

import contextlib
import functools
import numbers
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, cast

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.weak import WeakTensorKeyDictionary

from .._aten._device import Device, ReadWhileRecording, device, raising_failures
from .._aten._recording import Recording, announced, signature_of
from .._aten._storage import Watch, contents_of, is_on_device, watching
from .._cache import Cache
from .._errors import GraphError
from .._inspection import Inspection
from .._native import Handle
from .._session import current
from ._name import NAME
from ._optimisers import parameters_on_device

R = TypeVar("R")
_CACHED_SIGNATURES = 16
_CACHED_RATES = 16
# After so many recordings in a row that served only once, the caller is told why the step is slow.
_FRUITLESS_RECORDINGS = 5


class _Step(NamedTuple):
    recording: Recording
    bound: list[weakref.ref[Handle]]
    """The storages from outside that it uses. If one is gone, the program has put another in its place."""
    read_gradients: list[tuple[torch.Tensor, Handle]]
    """The leaves whose earlier gradients it uses, each with the storage that its gradient had."""
    new_gradients: list[tuple[torch.Tensor, torch.Tensor | None]]
    """The leaves whose `grad` it replaces. A replay runs no Python, so it must set that itself."""

    def is_current(self) -> bool:
        has_same_gradients = all(_storage_of(leaf.grad) is held for leaf, held in self.read_gradients)
        return has_same_gradients and all(reference() for reference in self.bound)


class Captured(Generic[R]):
    """A function that `capture` has wrapped."""

    def __init__(self, function: Callable[..., R]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._steps: Cache[_Step] = Cache(_CACHED_SIGNATURES)
        self._optimisers: list[Any] = []
        self._modules: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        # These are the tensors that collect gradients, or would if they were not frozen.
        self._leaves = WeakTensorKeyDictionary()
        self._has_run = False
        self._recordings_in_a_row = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> R:
        if current.trace is not None:
            return self._function(*args, **kwargs)
        given, structure = _flattened(args, kwargs)
        moved = [_as_argument(each) for each in given]
        if not self._has_run:
            versions = [(own, own._version) for own, each in zip(moved, given, strict=True) if own is not each]
            args, kwargs = _unflattened(moved, structure)
            with self._observing():
                result = self._function(*args, **kwargs)
            if any(own._version != version for own, version in versions):
                raise GraphError("the captured function writes to an argument on the CPU; move that to the device")
            self._has_run = True
            return result

        arguments, settings, key = self._call(moved, structure)
        step = self._steps.get(key)
        if step is not None and step.is_current():
            self._recordings_in_a_row = 0
        else:
            self._note_recording()
            try:
                step = self._record(arguments, structure)
            except ReadWhileRecording:
                # This is not the first try, since a library's shortcuts make a quicker step where they can be taken.
                with announced():
                    step = self._record(arguments, structure)
            # A call that has changed more than tensors, as by making an optimiser's state, cannot stand for another.
            if self._settings(list(self._leaves)) == settings:
                self._steps.put(key, step)
        operands = step.recording.operands(arguments)
        step.recording.check(operands)
        with raising_failures() as session:
            session.lease.flush()
            session.lease.begin_update([])
            result = step.recording.replay(arguments, operands)
            session.lease.flush()
            for leaf, gradient in step.new_gradients:
                leaf.grad = gradient
        return cast("R", result)

    def inspect(self, /, *args: Any, profile: bool = False, **kwargs: Any) -> Inspection:
        """Describes the graph of a call with such arguments, without taking a step. A profile also times each kernel."""
        given, structure = _flattened(args, kwargs)
        arguments, _, key = self._call([_as_argument(each) for each in given], structure)
        step = self._steps.get(key)
        if step is None:
            raise GraphError("the function has not been recorded for such arguments; call it three times first")
        return step.recording.inspect(arguments, profile)

    def _call(self, moved: list[Any], structure: Any) -> tuple[list[Any], Hashable, Hashable]:
        """Gives a recording's arguments, the present settings, and all that decides which recording fits."""
        on = device()
        rates = [_on_device(on, float(group["lr"])) for group in self._groups_with_free_rates()]
        arguments = [*rates, *moved]
        leaves = list(self._leaves)
        settings = self._settings(leaves)
        lacks_gradient = [leaf.grad is None for leaf in leaves]
        return arguments, settings, (on, structure, signature_of(arguments), settings, *lacks_gradient)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimiser in self._optimisers for group in optimiser.param_groups]

    def _groups_with_free_rates(self) -> list[dict[str, Any]]:
        """These optimisers take their learning rate as a tensor, so a new one needs no new recording."""
        return [group for group in self._groups() if group.get("capturable")]

    def _settings(self, leaves: list[torch.Tensor]) -> Hashable:
        """What a script changes between steps, and the function reads."""
        return (
            repr([_settings_of(group) for group in self._groups()]),
            tuple([len(optimiser.state) for optimiser in self._optimisers]),
            tuple([module.training for module in self._modules]),
            tuple([(id(leaf), leaf.requires_grad) for leaf in leaves]),
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(NAME) and torch.get_autocast_dtype(NAME),
        )

    @contextlib.contextmanager
    def _observing(self) -> Iterator[Watch]:
        """Learns which optimisers, modules and leaves the function uses."""

        def note_optimiser(optimiser: Any, args: Any, kwargs: Any) -> None:
            if optimiser not in self._optimisers:
                _count_on_device(optimiser)
                self._optimisers.append(optimiser)
                self._leaves.update((each, None) for each in parameters_on_device(optimiser))
            if current.trace is not None:
                _check_state(optimiser)

        def note_module(module: torch.nn.Module, args: Any) -> None:
            self._modules.add(module)
            self._leaves.update((each, None) for each in module.parameters(recurse=False))

        with (
            register_optimizer_step_pre_hook(note_optimiser),
            torch.nn.modules.module.register_module_forward_pre_hook(note_module),
            watching() as watch,
        ):
            yield watch
        outside = [leaf for leaf in watch.leaves.values() if not contents_of(leaf.untyped_storage()).awaits_function]
        self._leaves.update((leaf, None) for leaf in outside)
        watch.leaves.clear()

    def _note_recording(self) -> None:
        self._recordings_in_a_row += 1
        if self._recordings_in_a_row == _FRUITLESS_RECORDINGS:
            warnings.warn(
                "the captured function is recorded anew at each call, so it is no quicker. It gets new shapes or "
                "numbers, an optimiser's settings change, or it uploads or replaces a tensor that it reads",
                stacklevel=3,
            )

    def _record(self, arguments: list[Any], structure: Any) -> _Step:
        groups = self._groups_with_free_rates()

        def run(*stand_ins: Any) -> Any:
            args, kwargs = _unflattened(stand_ins[len(groups) :], structure)
            with _rates_replaced(groups, stand_ins):
                result = self._function(*args, **kwargs)
            for each in tree_leaves(result):
                _check_plain(each, "result")
            return result

        for optimiser in self._optimisers:
            _count_on_device(optimiser)
        rates = [(group, group["lr"]) for group in self._groups()]
        before = [(leaf, _storage_of(leaf.grad)) for leaf in self._leaves]
        # A trace belongs to one thread, and PyTorch may run the backward pass on another.
        with self._observing() as watch, torch.autograd.set_multithreading_enabled(False):
            recording = Recording(run, arguments)
        if any(group["lr"] != rate for group, rate in rates):
            raise _scheduler_inside()
        return _Step(
            recording,
            [weakref.ref(held) for held in watch.storages if not held.awaits_function],
            [(leaf, held) for leaf, held in before if held is not None and held in watch.storages],
            [(leaf, leaf.grad) for leaf, held in before if _storage_of(leaf.grad) is not held],
        )


def capture(function: Callable[..., R]) -> Captured[R]:
    """Makes each call of a training step one launch, in which the step's Python does not run.

    The first call runs as usual, and the second is recorded. Tensors among the arguments may be others at each call,
    and may be on the CPU. docs/guides/training.md says what else may change.
    """
    return Captured(function)


def _flattened(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
    """The usual call, of tensors alone, has no structure. Finding one takes a tenth of a small step's time."""
    if not kwargs and all(type(each) is torch.Tensor for each in args):
        return list(args), None
    leaves, structure = tree_flatten((args, kwargs))
    return leaves, structure


def _unflattened(leaves: Sequence[Any], structure: Any) -> Any:
    return (leaves, {}) if structure is None else tree_unflatten(leaves, structure)


@functools.lru_cache(maxsize=_CACHED_RATES)
def _on_device(on: Device, rate: float) -> torch.Tensor:
    """A rate that stays the same is uploaded only once."""
    return torch.tensor(rate, device=NAME)


def _storage_of(gradient: torch.Tensor | None) -> Handle | None:
    return None if gradient is None or gradient.is_cpu else contents_of(gradient.untyped_storage())


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {**group, "params": len(group["params"]), "lr": None if group.get("capturable") else group["lr"]}


def _check_plain(value: Any, role: str) -> None:
    """A replay would not see the tensors inside any other object."""
    if not isinstance(value, torch.Tensor | numbers.Number | str | torch.dtype | torch.device | None):
        raise GraphError(
            f"a captured function's {role} cannot be a {type(value).__name__}; "
            "use tensors and numbers, in tuples, lists or dicts"
        )


def _as_argument(value: Any) -> Any:
    _check_plain(value, "argument")
    if not isinstance(value, torch.Tensor):
        return value
    if value.requires_grad:
        raise GraphError(
            "no gradient reaches an argument of a captured function; detach it, or refer to it from inside"
        )
    return value if is_on_device(value) else value.to(NAME)


def _count_on_device(optimiser: Any) -> None:
    """An optimiser counts its steps on the CPU unless it is told otherwise, and a replay would not advance that."""
    for group in optimiser.param_groups:
        if "capturable" in group:
            group["capturable"] = True
            for state in filter(None, map(optimiser.state.get, group["params"])):
                state.update({name: each.to(NAME) for name, each in state.items() if isinstance(each, torch.Tensor)})


def _check_state(optimiser: Any) -> None:
    values = [value for state in optimiser.state.values() for value in state.values() if value is not None]
    if not all(isinstance(value, torch.Tensor) and value.device.type == NAME for value in values):
        raise GraphError(
            f"{type(optimiser).__name__} keeps a part of its state on the CPU, where a captured step cannot change it; "
            "call its step() outside the function, or use another optimiser"
        )


@contextlib.contextmanager
def _rates_replaced(groups: list[dict[str, Any]], rates: tuple[Any, ...]) -> Iterator[None]:
    originals = [group["lr"] for group in groups]
    try:
        for group, rate in zip(groups, rates, strict=False):
            group["lr"] = rate
        yield
        if any(group["lr"] is not rate or rate._version > 1 for group, rate in zip(groups, rates, strict=False)):
            raise _scheduler_inside()
    finally:
        for group, original in zip(groups, originals, strict=True):
            group["lr"] = original


def _scheduler_inside() -> GraphError:
    return GraphError(
        "the captured function changes a learning rate, which a replay would not; step a scheduler outside"
    )
