"""The exceptions. Each is an `Error`, and also the built-in one that NumPy users would catch."""

from __future__ import annotations


class Error(Exception):
    """Something that the server, or the client on its behalf, refused or failed to do.

    Attributes:
        reason: The protocol's stable name for the cause, such as ``SHAPE_MISMATCH``.
        request_id: Under which the server logged it, if it did.
        retry_after: Seconds to wait before trying again, if the server shed the request.
    """

    reason: str = "UNKNOWN"
    request_id: str | None = None
    retry_after: float | None = None


class RequestError(Error, ValueError):
    """The call makes no sense as it stands."""

    reason = "INVALID_REQUEST"


class ShapeError(RequestError):
    """Shapes do not fit the operation or the graph."""

    reason = "SHAPE_MISMATCH"


class DTypeError(RequestError, TypeError):
    """Element types do not fit the operation or the graph."""

    reason = "TYPE_MISMATCH"


class GraphError(RequestError):
    """A graph, a model or a traced function is not valid."""

    reason = "INVALID_GRAPH"


class KernelError(GraphError):
    """Your kernel does not compile, or its arguments do not fit."""

    reason = "INVALID_KERNEL"


class OutOfRangeError(RequestError, IndexError):
    """An index or an axis lies outside its range."""

    reason = "INDEX_OUT_OF_RANGE"


class UnsupportedError(Error):
    """This lease, back end, card or installation cannot do that."""

    reason = "UNSUPPORTED"


class GradientError(UnsupportedError, RuntimeError):
    """PyTorch's ``backward()`` reached a result that the device computed."""

    reason = "NO_GRADIENT"


class NotFoundError(Error, LookupError):
    """The server has no such device or model, or the tensor belongs to another lease."""

    reason = "HANDLE_NOT_FOUND"


class OutOfMemoryError(Error, MemoryError):
    """The device, or your quota of it, has no room."""

    reason = "OUT_OF_MEMORY"


class LimitError(Error):
    """The request is past one of the server's limits, and would be again."""

    reason = "LIMIT_EXCEEDED"


class BusyError(Error):
    """Too much is queued. The same call may pass after `retry_after` seconds."""

    reason = "QUEUE_FULL"


class CancelledError(Error):
    """The command, or one that it depends on, was withdrawn."""

    reason = "CANCELLED"


class LeaseLostError(Error):
    """The lease is over, and its tensors and graphs are gone. `Client.reopen` takes a new one."""

    reason = "LEASE_NOT_FOUND"


class PrecisionError(Error, OverflowError):
    """A value of a model that runs in f16 is too large for that type."""

    reason = "OVERFLOW"


class DeviceError(Error):
    """The device, its driver or a library failed."""

    reason = "DEVICE_FAULT"


class AccessError(Error):
    """The server does not know your token, or does not let you do that."""

    reason = "PERMISSION_DENIED"


class UnreachableError(Error, ConnectionError):
    """The server cannot be reached, or the way to it broke."""

    reason = "UNREACHABLE"


class ForkError(Error, RuntimeError):
    """A forked process used something that its parent had opened."""

    reason = "FORKED"


_CLASSES: dict[str, type[Error]] = {
    **{kind.reason: kind for kind in list(globals().values()) if isinstance(kind, type) and issubclass(kind, Error)},
    "INVALID_TENSOR": RequestError,
    "SHAPE_OVERFLOW": ShapeError,
    "GRAPH_CYCLE": GraphError,
    "DATA_RACE": GraphError,
    "DEVICE_NOT_FOUND": NotFoundError,
    "MODEL_NOT_FOUND": NotFoundError,
    "QUOTA_EXCEEDED": OutOfMemoryError,
    "LEASE_EXPIRED": LeaseLostError,
    "WORKER_LOST": LeaseLostError,
    "DEVICE_UNAVAILABLE": DeviceError,
    "UNAUTHENTICATED": AccessError,
    "TRANSFER_INCOMPLETE": UnreachableError,
}

# A traceback shows an exception's module, and users know these classes as `telegpu.Error` and so on.
for _class in _CLASSES.values():
    _class.__module__ = "telegpu"

# The server's remedies name the command line's flags, which Python spells differently.
_SPELLINGS = {
    "with --no-fuse": "with fuse=False",
    "--ca ": "ca= ",
    "(--cert)": "(cert=)",
    "(--key)": "(key=)",
    "use --format dot, and": "use dot(), and",
    "`telegpu doctor`": "telegpu.doctor()",
}

# The name of the node whose index is out of range when an integer's exponent is negative.
_EXPONENT_CHECK = "exponent_check"
_NEGATIVE_POWER = "integers cannot be raised to negative integer powers; convert the base to a float type first"


def _from_reason(reason: str, message: str, request_id: str | None, retry_after: float | None) -> Error:
    if reason == OutOfRangeError.reason and _EXPONENT_CHECK in message:
        reason = RequestError.reason
        message = _NEGATIVE_POWER
    for flag, argument in _SPELLINGS.items():
        message = message.replace(flag, argument)
    error = _CLASSES.get(reason, Error)(message)
    error.reason = reason
    error.request_id = request_id
    error.retry_after = retry_after
    return error


def _forked() -> Error:
    return ForkError(
        "this process was forked, and the connection with its tensors and graphs belongs to the parent; "
        "call telegpu.connect() in the child, or start it with multiprocessing's 'spawn' method"
    )


def _host_state(what: str) -> Error:
    return RequestError(
        f"{what} is an array, and only a tensor on the device can be state that is updated in place; "
        "upload it with gpu.tensor() first"
    )


def _scalar_state() -> Error:
    return RequestError(
        "an argument of the graph function is a computed number, which like a NumPy scalar cannot be updated in place; "
        "make state with gpu.tensor(value), or write `a = a + b` for a new value"
    )


def _element_write() -> Error:
    return RequestError("an element that was read is a copy, as in NumPy; assign to the subscript, as in x[0, 1] = 7")


def _broadcast_write() -> Error:
    return RequestError("a broadcast tensor is read-only; write to a copy()")


def _rearranged_write() -> Error:
    return GraphError(
        "a frozen function cannot write to a reshape of an argument that is not contiguous, since it cannot tell "
        "whether that is a view; pass a copy(), write to a copy(), or leave out frozen=True"
    )
