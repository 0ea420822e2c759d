"""`Client`, which holds a lease on a device, and the functions that connect to a server."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, Self, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike

from . import _dtypes, _indexing, _native, _promotion
from ._arrays import Operand, as_array, dtype_of, in_kind, lend, receive
from ._doctor import Report, examine
from ._errors import ForkError, RequestError, ShapeError, UnreachableError
from ._function import Function
from ._graphs import Graph
from ._pytorch import Module
from ._served import Models
from ._server import Backend, Server
from ._session import Session, current
from ._tensor import Tensor, computed, factors, operand_of

R = TypeVar("R")
File = str | os.PathLike[str]


class _LeaseTerms(NamedTuple):
    device: int | None
    own_kernels: bool
    same_host: bool | None
    label: str | None = None


def _program_name() -> str:
    """Names the script or the notebook, since every Python program has the same executable."""
    script = os.environ.get("JPY_SESSION_NAME") if "ipykernel" in sys.modules else None
    name = os.path.basename(script or (sys.argv[0] if sys.argv else ""))
    return "python" if name in ("", "-", "-c") else name.encode(errors="replace").decode()


class Client:
    """A lease on one device of a server, from `connect` or `local`. Threads may share it.

    The lease ends on `close`, at the end of a ``with`` block, when neither it nor any of its tensors or graphs is in use,
    and when the program exits.

    Attributes:
        server: The private server, if `local` started one.
    """

    def __init__(
        self,
        connection: _native.Connection,
        terms: _LeaseTerms,
        server: Server | None = None,
    ) -> None:
        self._terms = terms
        self.server = server
        self._open(connection)

    def _open(self, connection: _native.Connection) -> None:
        self._session = Session(connection.lease(*self._terms, _program_name()), self.server)
        self._connection = connection.for_lease(self._session.lease)

    @property
    def address(self) -> str:
        """The server's address, as ``HOST:PORT``."""
        return self._connection.address

    @property
    def device(self) -> str:
        """The device's label, such as ``cuda:0`` or ``cpu:0``."""
        return self._session.device

    @property
    def device_name(self) -> str:
        """The name that the device reports for itself."""
        return self._session.device_name

    @property
    def transport(self) -> str:
        """How commands and tensors travel: ``TCP``, ``TLS`` or ``shared memory``."""
        return self._session.lease.describe()[2]

    @property
    def models(self) -> Models:
        """The models that the server serves to all of its users."""
        return Models(self._connection)

    def tensor(self, values: ArrayLike, dtype: Any = None) -> Tensor:
        """Puts an array on the device: NumPy's or PyTorch's in any layout, or whatever ``numpy.asarray`` takes.

        A large contiguous array is sent from where it lies. Any array may be changed once this returns.
        `dtype` converts it, and refuses to do more than round its values.
        """
        name = None if dtype is None else _dtypes.name_of(dtype)
        if isinstance(values, Tensor) and values._session is self._session:
            held = _promotion.kept_whole(self._session, values._held, name or values._held.dtype)
            return values._derived("Identity") if held is values._held else Tensor(self._session, held, [values])
        array = as_array(values, name)
        if current.trace is not None:
            return Tensor(self._session, self._session.copy(array), [values])
        return Tensor(self._session, self._session.upload(array), [values])

    def full(self, shape: int | Sequence[int], value: float, dtype: Any = "f32") -> Tensor:
        """A tensor of one value, made on the device."""
        one = as_array(value, _dtypes.name_of(dtype))
        extents = _indexing.whole_numbers(shape)
        if not _indexing.broadcasts(one.shape, extents):
            raise ShapeError(f"values of shape {one.shape} do not fit in a tensor of shape {extents}")
        return Tensor(self._session, self._session.apply("Expand", [one], shape=extents), [value])

    def zeros(self, shape: int | Sequence[int], dtype: Any = "f32") -> Tensor:
        """A tensor of zeros, made on the device."""
        return self.full(shape, 0, dtype)

    def gemm(
        self,
        a: ArrayLike,
        b: ArrayLike,
        c: ArrayLike | None = None,
        *,
        alpha: float = 1.0,
        beta: float = 1.0,
        trans_a: bool = False,
        trans_b: bool = False,
        tf32: bool = False,
        scales: tuple[float, float] = (1.0, 1.0),
        output_dtype: Any = None,
    ) -> Any:
        """``alpha · a @ b + beta · c``, with batches and vectors as in ``numpy.matmul``.

        If an operand is a `Tensor`, the product is only recorded, and stays on the device. Otherwise it comes back:
        as a PyTorch tensor if an operand is one, else as a NumPy array. `a` and `b` are promoted as in NumPy,
        and an array `c` is converted to the product's type.

        Args:
            tf32: Allows f32 operands to be rounded to TF32, which is several times faster.
            scales: What fp8 operands were divided by.
            output_dtype: Of an fp8 product: f32 by default, f16 or bf16.
        """
        session = self._session
        sources = a, b, c
        left, right = factors(session, a, b)
        left, trans_a = _row_major(left, trans_a)
        right, trans_b = _row_major(right, trans_b)
        settings: dict[str, Any] = {"alpha": float(alpha), "beta": float(beta), "tf32": bool(tf32)}
        settings.update(trans_a=trans_a, trans_b=trans_b, scale_a=float(scales[0]), scale_b=float(scales[1]))
        if output_dtype is not None:
            settings["output_dtype"] = _dtypes.name_of(output_dtype)
        operands = [left, right]
        if c is not None:
            factor = dtype_of(left)
            product = settings.get("output_dtype") or ("f32" if factor in _dtypes.FP8 else factor.replace("i8", "i32"))
            operands.append(operand_of(c) if isinstance(c, Tensor) else as_array(c, product))
        arrays = [operand for operand in operands if isinstance(operand, np.ndarray)]
        if current.trace is not None or len(arrays) < len(operands):
            return computed(session, session.apply("Gemm", operands, **settings), sources)
        return in_kind(receive(session.lease.gemm([lend(each) for each in arrays], settings)), sources)

    @overload
    def graph(self, function: Callable[..., R], *, frozen: bool = False) -> Function[R]: ...

    @overload
    def graph(self, *, frozen: bool = False) -> Callable[[Callable[..., R]], Function[R]]: ...

    def graph(self, function: Callable[..., R] | None = None, *, frozen: bool = False) -> Any:
        """Decorates a function as `telegpu.graph` does. It then takes arrays alone too, and gives arrays for them."""
        decorate = functools.partial(Function, default_session=self._current_session, frozen=frozen)
        return decorate if function is None else decorate(function)

    def load(
        self,
        model: Any,
        *,
        precision: Any = None,
        pooling: Literal["mean", "first", "last"] | None = None,
        normalize: bool = False,
        pooling_output: str | None = None,
        pooling_mask: str | None = None,
        fuse: bool = True,
    ) -> Graph:
        """Puts an ONNX model on the device, with its weights. docs/guides/models.md has the operators.

        Args:
            model: A path, an ``onnx.ModelProto`` or its bytes. A path that ends in ``.json`` is a graph file.
            precision: ``"f16"`` or ``"bf16"`` runs an f32 model in that type. Inputs and outputs keep theirs.
            pooling: Gives one ``embedding`` for each text: the mean of its tokens, or the first or the last.
            normalize: Scales each embedding to a length of 1.
            pooling_output: The output to pool, if several have three axes.
            pooling_mask: The input that is 0 for padding, if its name does not tell.
            fuse: False runs every operation as a step of its own.
        """
        if pooling is None and (normalize or pooling_output or pooling_mask):
            raise RequestError("normalize, pooling_output and pooling_mask go with pooling; give that too")
        how = None if pooling is None else (pooling, normalize, pooling_output, pooling_mask)
        name = None if precision is None else _dtypes.name_of(precision)
        with contextlib.ExitStack() as stack:
            if hasattr(model, "SerializeToString") or isinstance(model, bytes):
                content = model if isinstance(model, bytes) else model.SerializeToString()
                model = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.onnx")
                model.write_bytes(content)
            elif not isinstance(model, str | os.PathLike):
                raise RequestError(f"a {type(model).__name__} is no ONNX model; for a PyTorch module, use module()")
            return Graph(self._session, self._session.lease.load(os.path.expanduser(model), fuse, name, how))

    def module(
        self, module: Any, *, precision: Any = None, dynamic_axes: Sequence[int] = (), frozen: bool = False
    ) -> Module:
        """Runs a ``torch.nn.Module`` on the device: ``gpu.module(model)(x)``. Keep it, since it holds the weights there.

        Args:
            precision: ``"f16"`` or ``"bf16"`` runs its products in that type, as autocast does.
            dynamic_axes: It has no effect, since any axis may vary.
            frozen: Promises that the module does not change, so that a call need not compare it with a copy.
        """
        return Module(self._current_session, module, precision, frozen)

    def doctor(self) -> Report:
        """Checks this client's server, as `telegpu.doctor` does."""
        return examine(self._connection, self._terms.device, self._terms.same_host)

    def synchronize(self) -> None:
        """Waits for all recorded and queued work. An operation's failure shows only in the tensors that depend on it."""
        self._session.lease.synchronize()

    def reopen(self) -> None:
        """Takes a new lease, as is needed after a `LeaseLostError`. Tensors and loaded models do not carry over."""
        self._end_lease()
        self._open(self._connection.reconnect())

    def close(self) -> None:
        """Ends the lease, with its tensors and its queued work, and stops a private server."""
        try:
            self._end_lease()
        finally:
            if self.server:
                self.server.close()

    def _current_session(self) -> Session:
        """Functions and modules ask for the session at each call, since `reopen` replaces it."""
        return self._session

    def _end_lease(self) -> None:
        # A server that is away lets the lease expire, and a parent's lease is the parent's to end.
        with contextlib.suppress(UnreachableError, ForkError):
            self._session.lease.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<telegpu.Client {self.device} {self.device_name!r}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Client cannot be pickled; call telegpu.connect() in each process")


def _row_major(operand: Operand, is_transposed: bool) -> tuple[Operand, bool]:
    """Spares a transposed or Fortran-order matrix its copy."""
    if isinstance(operand, np.ndarray) and operand.ndim > 1 and operand.itemsize > 1 and not operand.flags.c_contiguous:
        swapped = operand.swapaxes(-1, -2)
        if swapped.flags.c_contiguous and operand.nbytes > 1 << 16:
            return swapped, not is_transposed
    return operand, bool(is_transposed)


def connect(
    address: str | None = None,
    *,
    device: int | None = None,
    own_kernels: bool = False,
    token: str | None = None,
    ca: File | None = None,
    cert: File | None = None,
    key: File | None = None,
    same_host: bool | None = None,
    label: str | None = None,
) -> Client:
    """Takes a lease on a device of a server.

    What is not given comes from ``TELEGPU_SERVER``, ``TELEGPU_TOKEN`` and ``TELEGPU_CA``, or from ``telegpu login``.

    Args:
        address: ``HOST:PORT``, in plain text on loopback and TLS elsewhere; ``http://`` or ``https://`` says it outright.
        device: Its number; by default the one with the most room for each lease.
        own_kernels: Allows a `Kernel`. The lease then gets a worker process to itself.
        token: Yours, on a server with users.
        ca: The certificate to trust: a file in PEM, or the word after ``--ca`` in a login line.
        cert: Your certificate, for mutual TLS.
        key: Its private key.
        same_host: False goes over the network even to a server on this machine.
        label: What the lease is for, which ``telegpu top`` shows; by default ``TELEGPU_LABEL``.
    """
    terms = _LeaseTerms(device, own_kernels, same_host, label)
    return Client(_native.Connection(address, token, [ca, cert, key]), terms)


def local(
    backend: Backend = "auto", *, device: int | None = None, own_kernels: bool = False, flags: Sequence[File] = ()
) -> Client:
    """Starts a private `Server` on this machine, and connects to it. It stops with the client.

    With ``"auto"`` on a machine that has no NVIDIA card, it warns that the CPU computes.
    """
    server = Server(backend, flags)
    try:
        connection = _native.Connection(server.address, server.token, [None] * 3)
        gpu = Client(connection, _LeaseTerms(device, own_kernels, None), server)
    except BaseException:
        server.close()
        raise
    if backend == "auto" and gpu.device.startswith("cpu"):
        warnings.warn("this machine has no NVIDIA GPU, so the CPU computes; local('cpu') asks for that", stacklevel=2)
    return gpu


def models(
    address: str | None = None,
    *,
    token: str | None = None,
    ca: File | None = None,
    cert: File | None = None,
    key: File | None = None,
) -> Models:
    """The models that a server serves, without taking a lease. The arguments are those of `connect`."""
    return Models(_native.Connection(address, token, [ca, cert, key]))


def doctor(
    address: str | None = None,
    *,
    token: str | None = None,
    ca: File | None = None,
    cert: File | None = None,
    key: File | None = None,
) -> Report:
    """Checks a server's machine and devices with real work, and measures the way to it. That takes seconds.

    The arguments are those of `connect`. Where that would fail, this says why, as a finding.
    """
    return examine(_native.Connection(address, token, [ca, cert, key]))
