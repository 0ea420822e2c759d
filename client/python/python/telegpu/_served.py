"""The models that a server serves from its ``--models`` folder. They need no lease."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from . import _dtypes, _native
from ._arrays import Array, lend, receive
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
    max_batch_tokens: int | None = None
    text_task: Literal["embedding", "reranking", "classification"] | None = None
    max_text_length: int | None = None


class Rank(NamedTuple):
    """How well the text at a position of a request answers its query."""

    position: int
    score: float


def _info(description: str) -> ModelInfo:
    facts = json.loads(description)
    for side in ("inputs", "outputs"):
        facts[side] = {
            each["name"]: each["dtype"] and Spec(_dtypes.NUMPY[each["dtype"]], tuple(each["shape"]))
            for each in facts[side]
        }
    facts["trials"] = [ModelTrial(**trial) for trial in facts["trials"]]
    return ModelInfo(**{name: facts[name] for name in ModelInfo.__dataclass_fields__})


def _listed(texts: str | Iterable[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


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

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        truncate: bool | None = None,
        normalize: bool | None = None,
        dimensions: int | None = None,
        prompt: str | None = None,
    ) -> Array:
        """Gives a row of float32 for each text, or one vector for a single string.

        Args:
            texts: Any number of them, which the server tokenizes.
            truncate: Whether a text that is too long is cut, or else refused. By default, the model's settings say.
            normalize: Whether each vector is scaled to a length of 1. By default, the model's folder says.
            dimensions: How many leading elements of each vector are kept, before it is scaled.
            prompt: The name of the model's prompt that goes before each text, such as ``"query"``.
        """
        refuse_while_tracing("call a served model")
        vectors = receive(self._native.embed(_listed(texts), truncate, normalize, dimensions, prompt))
        return vectors.reshape(-1) if isinstance(texts, str) else vectors

    def rerank(
        self, query: str, texts: Iterable[str], *, truncate: bool | None = None, raw_scores: bool = False
    ) -> list[Rank]:
        """Ranks the texts, best first. A score lies between 0 and 1, or with `raw_scores` is the model's logit."""
        refuse_while_tracing("call a served model")
        return [Rank(*rank) for rank in self._native.rerank(query, _listed(texts), truncate, raw_scores)]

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
