"""The models that a server serves from its ``--models`` folder. They need no lease."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from . import _dtypes, _native
from ._arrays import lend
from ._errors import NotFoundError
from ._graphs import Outputs, Spec, by_name, input_array, outputs_of
from ._session import refuse_while_tracing


@dataclass(frozen=True)
class ModelTrial:
    """How one setting of ``model.toml`` changed the results of made-up requests, when the model was loaded.

    A difference is a relative error, where 0.01 is 1%. A model is served without a section that ``"differs"``.
    """

    kind: Literal["precision", "padding", "batching"]
    verdict: Literal["passed", "differs", "not_run"]
    difference: float | None
    limit: float | None
    length: int | None
    note: str | None


@dataclass(frozen=True)
class ModelInfo:
    """A model's description, as ``telegpu model list --json`` has it.

    An extent that varies is -1. An output is None if its type is only known once there are inputs.
    """

    name: str
    state: Literal["ready", "loading", "unloaded", "failed"]
    problem: str | None
    version: int | None
    devices: list[str]
    precision: str | None
    weight_bytes: int
    max_batch_size: int
    padded_lengths: list[int]
    inputs: dict[str, Spec]
    outputs: dict[str, Spec | None]
    max_length: int | None = None
    trials: list[ModelTrial] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    ignored_settings: list[str] = field(default_factory=list)


def _info(description: str) -> ModelInfo:
    facts = json.loads(description)
    for side in ("inputs", "outputs"):
        facts[side] = {
            each["name"]: each["dtype"] and Spec(_dtypes.NUMPY[each["dtype"]], tuple(each["shape"]))
            for each in facts[side]
        }
    facts["trials"] = [ModelTrial(**trial) for trial in facts["trials"]]
    return ModelInfo(**{name: facts[name] for name in ModelInfo.__dataclass_fields__})


class ServedModel:
    """A model on a server, from `Models.get`. Any number of threads may call it, and the server batches them if it may.

    Attributes:
        info: As it was then. Arrays are converted to its inputs' types, if that does no more than round them.
    """

    def __init__(self, native: _native.ServedModel, info: ModelInfo) -> None:
        self._native = native
        self.info = info
        self._dtypes = {name: _dtypes.NAMES[spec.dtype] for name, spec in info.inputs.items()}

    def __call__(self, /, *args: Any, **named: Any) -> Outputs:
        """Takes inputs by position or name, and gives all outputs."""
        return self.run(by_name(list(self._dtypes), args, named))

    def run(self, inputs: Mapping[str, Any], *, outputs: Sequence[str] = ()) -> Outputs:
        """Gives these outputs, or all. They are PyTorch tensors if an input is one."""
        refuse_while_tracing("call a served model")
        lent = {name: lend(input_array(name, value, self._dtypes)) for name, value in inputs.items()}
        return outputs_of(self._native.infer(lent, [outputs] if isinstance(outputs, str) else outputs), inputs)

    def __repr__(self) -> str:
        return f"<telegpu.ServedModel {self.info.name!r} ({', '.join(self.info.inputs)})>"


class Models:
    """A server's models, from `telegpu.models` or `Client.models`."""

    def __init__(self, connection: _native.Connection) -> None:
        self._native = connection.models()

    def list(self) -> list[ModelInfo]:
        """Lists the models that are served, and those that only lie in the folder."""
        return [_info(description) for description in self._native.describe()]

    def get(self, name: str, version: int | None = None) -> ServedModel:
        """A model to call. With a version, its calls fail rather than run any other."""
        served = {info.name: info for info in self.list() if info.version is not None}
        if name not in served:
            error = NotFoundError(f"no model {name!r} is served; these are: {', '.join(map(repr, served)) or 'none'}")
            error.reason = "MODEL_NOT_FOUND"
            raise error
        return ServedModel(self._native.model(name, version), served[name])

    def load(self, name: str, version: int | None = None) -> ModelInfo:
        """Serves that version from the server's folder, else the highest, and waits until it is warm. For admins."""
        return _info(self._native.load(name, version))

    def unload(self, name: str) -> None:
        """Stops serving a model, and frees its memory. For admins."""
        self._native.unload(name)
