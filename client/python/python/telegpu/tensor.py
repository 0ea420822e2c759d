"""Tensors on the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from . import _dtypes, _indexing, _native
from ._arrays import Array, as_array, is_torch, receive, to_torch
from ._session import Session
from ._trace import Operand, Resident, Value, current, dtype_of, escaped, refuse_while_tracing
from .errors import DTypeError, RequestError, ShapeError

Axes = int | Sequence[int] | None
_Method = Callable[["Tensor", ArrayLike], "Tensor"]

# NumPy's own functions that stay on the device. `ops` fills it.
NUMPY_FUNCTIONS: dict[object, Callable[..., Any]] = {}
_NUMBERS = (bool, int, float)


def _operator(op: str) -> tuple[_Method, _Method, _Method]:
    """The method, its reflection, and its form in place."""

    def method(a: Any, b: Any) -> Tensor:
        return matmul(a, b) if op == "MatMul" else combine(op, a, b, in_floats=op == "Div")

    return method, lambda self, other: method(other, self), lambda self, other: self.assign(method(self, other))


class Tensor:
    """An array that lives on the device, from `Client.tensor`. It is freed when nothing refers to it.

    Operations follow NumPy's broadcasting and type promotion, and take arrays and numbers too. They only queue
    work, so a failure on the device shows in the first `numpy` or `wait` that depends on it. Every result has memory
    of its own: there are no views.
    """

    __slots__ = ("__weakref__", "_held", "_session")

    def __init__(self, session: Session, held: Resident) -> None:
        self._session, self._held = session, held

    @property
    def dtype(self) -> np.dtype[Any]:
        """As NumPy has it, with bf16 and fp8 from ``ml_dtypes``."""
        return _dtypes.NUMPY[self._held.dtype]

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis."""
        return self._held.shape

    @property
    def ndim(self) -> int:
        """The count of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The count of elements."""
        return math.prod(self.shape)

    @property
    def device(self) -> str:
        """Such as ``cuda:0`` or ``cpu:0``."""
        return self._session.device

    def numpy(self) -> Array:
        """Waits for the values, and brings them here."""
        return receive(self._handle("read values").download())

    def torch(self) -> Any:
        """The same, as a PyTorch tensor."""
        return to_torch(self.numpy())

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ShapeError(f"a tensor of shape {self.shape} is not one number; reduce or index it first")
        return self.numpy().item()

    def wait(self) -> Tensor:
        """Waits for the command that made the tensor, and raises its error. For updates, see `Client.synchronize`."""
        self._handle("wait").wait()
        return self

    def assign(self, values: ArrayLike) -> Tensor:
        """Overwrites the tensor with values that broadcast to it, as ``+=`` and its like do too."""
        (source,), name = promoted([self, values])[1:], self._held.dtype
        if dtype_of(source) not in _dtypes.INTEGERS and name in _dtypes.INTEGERS:
            raise DTypeError(f"the tensor holds {name}, and the values are {dtype_of(source)}; convert them first")
        if isinstance(source, np.ndarray) or source.shape != self.shape:
            source = self._session.apply("Expand", [source], shape=self.shape)
        if source.shape != self.shape:
            raise ShapeError(f"values of shape {source.shape} do not fit in a tensor of shape {self.shape}")
        if source.dtype != name:
            source = self._session.apply("Cast", [source], to=name)
        self._held = self._session.overwrite(self._held, source)
        return self

    def astype(self, dtype: Any) -> Tensor:
        """Converted, as ONNX's ``Cast`` does."""
        return self._apply("Cast", to=_dtypes.name_of(dtype))

    def copy(self) -> Tensor:
        """Another tensor with these values."""
        return self._apply("Identity")

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """One extent may be -1."""
        extents = _indexing.whole_numbers(shape)
        return self._apply("Reshape", shape=extents, allowzero=0 in extents)

    def transpose(self, *axes: int | Sequence[int] | None) -> Tensor:
        """With its axes in this order, or reversed."""
        order = (
            range(self.ndim)[::-1]
            if not axes or (len(axes) == 1 and axes[0] is None)
            else _indexing.whole_numbers(axes)
        )
        return self._apply("Transpose", perm=tuple(_indexing.axis_in(axis, self.ndim) for axis in order))

    def swapaxes(self, first: int, second: int) -> Tensor:
        """With two axes exchanged."""
        order = list(range(self.ndim))
        first, second = (_indexing.axis_in(axis, self.ndim) for axis in (first, second))
        order[first], order[second] = second, first
        return self.transpose(order)

    @property
    def T(self) -> Tensor:
        """With its axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        """With its last two axes exchanged."""
        return self.swapaxes(-1, -2)

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """Over some axes, or all. Integers are summed in i64."""
        return self._widened("i64")._reduce("ReduceSum", axis, keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """Over some axes, or all."""
        return self._widened("f64")._reduce("ReduceMean", axis, keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """Over some axes, or all."""
        return self._reduce("ReduceMax", axis, keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """Over some axes, or all."""
        return self._mirrored().max(axis, keepdims=keepdims)._mirrored()

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """The first position of the largest value along an axis, or among all elements."""
        if axis is None:
            return self.reshape(-1).argmax(0).reshape([1] * self.ndim if keepdims else [])
        return self._apply("ArgMax", axis=_indexing.axis_in(axis, self.ndim), keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """The first position of the least value along an axis, or among all elements."""
        return self._mirrored().argmax(axis, keepdims=keepdims)

    def cumsum(self, axis: int | None = None) -> Tensor:
        """Running sums along an axis, or over all elements."""
        if axis is None:
            return self.reshape(-1).cumsum(0)
        return self._widened("i64")._apply("CumSum", axis=_indexing.axis_in(axis, self.ndim))

    def __getitem__(self, key: Any) -> Tensor:
        """Takes numbers, slices, ``None`` and ``...``, or one array or tensor of indices among slices."""
        subscript, result = _indexing.parse(key, self.shape), self
        if subscript.cuts:
            axes, starts, ends, steps = zip(*subscript.cuts, strict=True)
            result = result._apply("Slice", axes=axes, starts=starts, ends=ends, steps=steps)
        if result.shape != tuple(subscript.shape):
            result = result.reshape(subscript.shape)
        if subscript.gather:
            axis, indices = subscript.gather[0], operand_of(subscript.gather[1])
            if dtype_of(indices) not in ("i32", "i64"):
                raise DTypeError(f"indices are i32 or i64, not {dtype_of(indices)}; for a mask, use telegpu.where()")
            result = Tensor(self._session, self._session.apply("Gather", [result._held, indices], axis=axis))
        return result.copy() if result is self else result

    __add__, __radd__, __iadd__ = _operator("Add")
    __sub__, __rsub__, __isub__ = _operator("Sub")
    __mul__, __rmul__, __imul__ = _operator("Mul")
    __truediv__, __rtruediv__, __itruediv__ = _operator("Div")
    __pow__, __rpow__, __ipow__ = _operator("Pow")
    __matmul__, __rmatmul__ = _operator("MatMul")[:2]
    __and__, __rand__, __iand__ = _operator("And")
    __or__, __ror__, __ior__ = _operator("Or")
    __lt__, __gt__ = _operator("Less")[:2]
    __le__, __ge__ = _operator("LessOrEqual")[:2]

    def __imatmul__(self, other: Tensor | ArrayLike) -> Self:
        product = self @ other
        if product.shape != self.shape:
            raise ShapeError(f"the product has the shape {product.shape}, not {self.shape}; use @ in place of @=")
        self.assign(product)
        return self

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else combine("Equal", self, other)

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else ~(self == other)

    def __neg__(self) -> Tensor:
        return self._apply("Neg")

    def __abs__(self) -> Tensor:
        return self._apply("Abs")

    def __invert__(self) -> Tensor:
        return self._mirrored() if self._held.dtype in _dtypes.INTEGERS[1:] else self._apply("Not")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of no dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __repr__(self) -> str:
        place = "in a graph function" if isinstance(self._held, Value) else f"on {self.device}"
        return f"<telegpu.Tensor {self.dtype} {self.shape} {place}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Tensor lives on the device, and cannot be pickled; pickle its numpy(), or call its copy()")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise RequestError("a Tensor lives on the device, so NumPy needs a copy of it")
        return np.asarray(self.numpy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc not in NUMPY_FUNCTIONS:
            raise DTypeError(f"the device cannot run this form of numpy.{ufunc.__name__}; call numpy() first")
        return NUMPY_FUNCTIONS[ufunc](*operands)

    def __array_function__(self, function: Any, types: object, args: Any, kwargs: Any) -> Any:
        if function not in NUMPY_FUNCTIONS:
            raise DTypeError(f"the device has no numpy.{function.__name__}; call numpy() first")
        return NUMPY_FUNCTIONS[function](*args, **kwargs)

    def _handle(self, action: str) -> _native.Handle:
        refuse_while_tracing(action)
        if isinstance(self._held, Value):
            raise escaped()
        return self._held

    def _apply(self, op: str, **attributes: Any) -> Tensor:
        return Tensor(self._session, self._session.apply(op, [self._held], **attributes))

    def _reduce(self, op: str, axis: Axes, keepdims: bool) -> Tensor:
        given = range(self.ndim) if axis is None else _indexing.whole_numbers(axis)
        axes = tuple(_indexing.axis_in(each, self.ndim) for each in given)
        return self._apply(op, axes=axes, keepdims=keepdims, noop_with_empty_axes=True)

    def _widened(self, name: str) -> Tensor:
        return self.astype(name) if self._held.dtype in _dtypes.INTEGERS and self._held.dtype != name else self

    def _mirrored(self) -> Tensor:
        """With the order of the values reversed, and no overflow."""
        if self._held.dtype == "bool":
            return self._apply("Not")
        return -1 - self if self._held.dtype in _dtypes.INTEGERS else -self


def is_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray | np.generic) or is_torch(value)


def operand_of(value: Any) -> Operand:
    return value._held if isinstance(value, Tensor) else as_array(value)


def session_of(values: Sequence[Any]) -> Session:
    for value in values:
        if isinstance(value, Tensor):
            return value._session
    if current.trace is None:
        raise RequestError("no operand is on a device; put one there with gpu.tensor()")
    return current.trace.session


def promoted(values: Sequence[Any], in_floats: bool = False) -> list[Operand]:
    """In their common type."""
    operands: list[Any] = [value if type(value) in _NUMBERS else operand_of(value) for value in values]
    names = [None if type(operand) in _NUMBERS else dtype_of(operand) for operand in operands]
    wanted = names[0]
    if wanted is None or names.count(wanted) < len(names):
        wanted = _dtypes.common(filter(None, names), [each for each in operands if type(each) in _NUMBERS])
    if in_floats and wanted in _dtypes.INTEGERS:
        wanted = "f64"
    for at, name in enumerate(names):
        if name is None:
            operands[at] = _number(operands[at], wanted)
        elif name != wanted and isinstance(operands[at], np.ndarray):
            operands[at] = operands[at].astype(_dtypes.NUMPY[wanted])
        elif name != wanted:
            operands[at] = values[at].astype(wanted)._held
    return operands


def _number(value: float, name: str) -> Array:
    try:
        return np.array(value if name in _dtypes.INTEGERS else float(value), _dtypes.NUMPY[name])
    except OverflowError:
        raise DTypeError(f"{name} cannot hold {value}; convert the tensor to a wider type") from None


def combine(op: str, *values: Any, in_floats: bool = False, **attributes: Any) -> Tensor:
    """Applies an operation whose operands share one type."""
    session = session_of(values)
    return Tensor(session, session.apply(op, promoted(values, in_floats), **attributes))


def factors(a: Any, b: Any) -> list[Operand]:
    left, right = operand_of(a), operand_of(b)
    names = dtype_of(left), dtype_of(right)
    is_fit = names[0] == names[1] or names[0] in _dtypes.FP8 and names[1] in _dtypes.FP8
    return [left, right] if is_fit else promoted([a, b])


def matmul(a: ArrayLike, b: ArrayLike) -> Tensor:
    """The product ``a @ b``, as ``numpy.matmul`` has it. `Client.gemm` has more settings."""
    session, (left, right) = session_of((a, b)), factors(a, b)
    if current.trace is not None:
        return Tensor(session, current.trace.record("MatMul", [left, right], {}))
    return Tensor(session, session.lease.queue_gemm([session.to_queue(left), session.to_queue(right)], None))
