"""Tensors on the device."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from . import _autograd, _dtypes, _indexing, _native, _promotion, _views
from ._arrays import Array, as_array, is_torch, receive, to_torch
from ._errors import DTypeError, RequestError, ShapeError
from ._session import Session, current, refuse_while_tracing
from ._values import Operand, Resident, TensorBase, Value, dtype_of, has_no_values

Axes = int | Sequence[int] | None
_Method = Callable[["Tensor", ArrayLike], "Tensor"]

# NumPy's own functions that stay on the device. `_numpy` fills it.
NUMPY_FUNCTIONS: dict[object, Callable[..., Any]] = {}


def _operator(op: str) -> tuple[_Method, _Method, _Method]:
    """The method, its reflection, and its form in place."""

    def method(a: Any, b: Any) -> Tensor:
        return matmul(a, b) if op == "MatMul" else arithmetic(op, a, b)

    def in_place(self: Tensor, other: Any) -> Tensor:
        if not _views.is_scalar(self):
            return self._update(op, other)
        if current.trace is not None and self._held in current.trace.scalar_arguments:
            raise _views.scalar_state()
        return method(self, other)

    return method, lambda self, other: method(other, self), in_place


class Tensor(TensorBase):
    """An array that lives on the device, from `Client.tensor`. It is freed when nothing refers to it.

    Operations follow NumPy's broadcasting and type promotion, and take arrays and numbers too. They only queue
    work, so a failure on the device shows in the first `numpy` or `wait` that depends on it.

    There are no views. Where NumPy gives one, the result is a copy that cannot be written while its base is in use,
    and cannot be read once its base has been written. Its `copy` has neither limit.

    Where NumPy gives a scalar, as for ``x.sum()``, ``+=`` and its like make a new tensor.
    """

    __slots__ = ("_is_tracked", "_session")

    def __init__(self, session: Session, held: Resident, sources: Iterable[Any] = ()) -> None:
        self._held = held
        self._aliasing = None
        self._session = session
        # A tracked tensor was computed from a PyTorch tensor that requires a gradient.
        self._is_tracked = bool(sources and _autograd.tracked(sources))
        if type(held) is Value:
            held.holders.append(weakref.ref(self))
            if current.trace is not None:
                current.trace.note_sources(sources)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The element type as NumPy has it, with bf16 and fp8 from ``ml_dtypes``."""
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
        """The device's label, such as ``cuda:0`` or ``cpu:0``."""
        return self._session.device

    def numpy(self) -> Array:
        """Waits for the values, and brings them here."""
        return receive(self._handle("read values").download())

    def torch(self) -> Any:
        """Waits for the values, and brings them here as a PyTorch tensor."""
        return _autograd.guard(to_torch(self.numpy()), [self])

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ShapeError(f"a tensor of shape {self.shape} is not one number; reduce or index it first")
        return self.numpy().item()

    def tolist(self) -> Any:
        """The values, as nested lists of Python numbers."""
        return self.numpy().tolist()

    def wait(self) -> Tensor:
        """Waits for the command that last wrote the tensor, and raises its error."""
        self._handle("wait").wait()
        return self

    def assign(self, values: ArrayLike) -> Tensor:
        """Overwrites the tensor with values that broadcast to it. They may be rounded, and must lose nothing else."""
        _views.check_writable(self)
        source = _promotion.assigned(self._session, unwrapped(values), self._held.dtype)
        if not _indexing.broadcasts(source.shape, self.shape):
            raise ShapeError(f"values of shape {source.shape} do not fit in a tensor of shape {self.shape}")
        if isinstance(source, np.ndarray) or source.shape != self.shape:
            source = self._session.apply("Expand", [source], shape=self.shape)
        self._held = self._session.overwrite(self._held, source)
        self._note_write([values])
        return self

    def astype(self, dtype: Any) -> Tensor:
        """Converts the values to another type, as ONNX's ``Cast`` does."""
        return self._converted("Cast", to=_dtypes.name_of(dtype))

    def copy(self) -> Tensor:
        """Another tensor with these values."""
        return self._converted("Identity")

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """Gives the values another shape. One extent may be -1."""
        return _views.mark_view(self._reshaped(_indexing.whole_numbers(shape)), self)

    def transpose(self, *axes: int | Sequence[int] | None) -> Tensor:
        """Puts the axes in this order, or reverses them."""
        is_reversal = not axes or (len(axes) == 1 and axes[0] is None)
        order = range(self.ndim)[::-1] if is_reversal else _indexing.whole_numbers(axes)
        if len(order) != self.ndim:
            raise ShapeError(f"{len(order)} axes were given for a tensor of {self.ndim} dimensions; name each once")
        perm = tuple(_indexing.axis_in(axis, self.ndim) for axis in order)
        return _views.mark_view(self._apply("Transpose", perm=perm), self)

    def swapaxes(self, first: int, second: int) -> Tensor:
        """Exchanges two axes."""
        order = list(range(self.ndim))
        first, second = (_indexing.axis_in(axis, self.ndim) for axis in (first, second))
        order[first], order[second] = second, first
        return self.transpose(order)

    @property
    def T(self) -> Tensor:
        """The tensor with its axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        """The tensor with its last two axes exchanged."""
        return self.swapaxes(-1, -2)

    def sum(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        """Sums over some axes, or all. Unless `dtype` says otherwise, integers are summed in 64 bits."""
        return self._cast(dtype)._summable()._reduce("ReduceSum", axis, keepdims)._cast(dtype)

    def mean(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        """Averages over some axes, or all. Unless `dtype` names another float type, integers give f64."""
        if dtype is not None and _dtypes.name_of(dtype) in _dtypes.INTEGERS:
            raise DTypeError("a mean is computed in a float type; convert its result with astype()")
        return self._cast(dtype)._widened("f64")._reduce("ReduceMean", axis, keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The largest value over some axes, or all. None of them may be empty."""
        if any(self.shape[each] == 0 for each in self._axes(axis)):
            raise ShapeError(f"an empty axis of the shape {self.shape} has no maximum or minimum; check the size first")
        return self._reduce("ReduceMax", axis, keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The least value over some axes, or all."""
        return self._mirrored().max(axis, keepdims=keepdims)._mirrored()

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """The first position of the largest value along an axis, or among all elements."""
        if axis is None:
            return self._reshaped((-1,)).argmax(0)._reshaped((1,) * self.ndim if keepdims else ())
        numbers = self._cast(np.int8) if self._held.dtype == "bool" else self
        return numbers._apply("ArgMax", axis=_indexing.axis_in(axis, self.ndim), keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """The first position of the least value along an axis, or among all elements."""
        return self._mirrored().argmax(axis, keepdims=keepdims)

    def cumsum(self, axis: int | None = None, dtype: Any = None) -> Tensor:
        """Running sums along an axis, or over all elements."""
        if axis is None:
            return self._reshaped((-1,)).cumsum(0, dtype)
        sums = self._cast(dtype)._summable()._apply("CumSum", axis=_indexing.axis_in(axis, self.ndim))
        return sums._cast(dtype)

    def __getitem__(self, key: Any) -> Tensor:
        """Takes numbers, slices, ``None`` and ``...``, or one array or tensor of indices among slices."""
        subscript = _indexing.parse(key, self.shape)
        result = self
        if subscript.cuts:
            axes, starts, ends, steps = zip(*subscript.cuts, strict=True)
            result = result._apply("Slice", axes=axes, starts=starts, ends=ends, steps=steps)
        if result.shape != tuple(subscript.shape):
            result = result._reshaped(tuple(subscript.shape))
        if subscript.gather:
            return result._gathered(*subscript.gather)
        if result is self:
            result = self.copy()
        return _views.mark_element(result, self) if subscript.is_element else _views.mark_view(result, self)

    def __setitem__(self, key: Any, values: Any) -> NoReturn:
        raise DTypeError("a part of a tensor cannot be assigned to; assign() the whole, or use telegpu.op('Assign')")

    __add__, __radd__, __iadd__ = _operator("Add")
    __sub__, __rsub__, __isub__ = _operator("Sub")
    __mul__, __rmul__, __imul__ = _operator("Mul")
    __truediv__, __rtruediv__, __itruediv__ = _operator("Div")
    __pow__, __rpow__, __ipow__ = _operator("Pow")
    __matmul__, __rmatmul__, __imatmul__ = _operator("MatMul")
    __and__, __rand__, __iand__ = _operator("And")
    __or__, __ror__, __ior__ = _operator("Or")
    __lt__, __gt__ = _operator("Less")[:2]
    __le__, __ge__ = _operator("LessOrEqual")[:2]

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else arithmetic("Equal", self, other)

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else ~(self == other)

    def __neg__(self) -> Tensor:
        return self._apply("Neg")

    def __pos__(self) -> Tensor:
        if self._held.dtype == "bool":
            raise DTypeError("unary + takes numbers, and the tensor holds bool; convert it with astype() first")
        return self._apply("Identity")

    def __abs__(self) -> Tensor:
        return self._apply("Identity" if self._held.dtype == "bool" else "Abs")

    def __invert__(self) -> Tensor:
        return self._mirrored() if self._held.dtype in _dtypes.INTEGERS[1:] else self._apply("Not")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of no dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: object) -> bool:
        return value is not None and bool((self == value).sum())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.shape or self._held.dtype not in _dtypes.INTEGERS[1:]:
            raise DTypeError(f"an index is one integer, not {self.dtype} of shape {self.shape}; convert or index it")
        return int(self)

    def __float__(self) -> float:
        return float(self.item())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __format__(self, spec: str) -> str:
        if not spec and (self.ndim or current.trace is not None):
            return repr(self)
        if self.ndim:
            raise DTypeError(f"a tensor of shape {self.shape} is not one number to format; reduce or index it first")
        return format(self.item(), spec)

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
            raise DTypeError(f"the device has no {function.__module__}.{function.__name__}; call numpy() first")
        return NUMPY_FUNCTIONS[function](*args, **kwargs)

    def _handle(self, action: str) -> _native.Handle:
        refuse_while_tracing(action)
        if not isinstance(self._held, _native.Handle):
            raise has_no_values(self._held)
        return self._held

    def _apply(self, op: str, **attributes: Any) -> Tensor:
        return _views.mark_scalar(self._derived(op, **attributes))

    def _converted(self, op: str, **attributes: Any) -> Tensor:
        """As in NumPy, a copy of a scalar is a scalar, and a copy of an array is an array."""
        return self._apply(op, **attributes) if _views.is_scalar(self) else self._derived(op, **attributes)

    def _derived(self, op: str, **attributes: Any) -> Tensor:
        """The result can be updated in place, even if it has no dimensions."""
        return Tensor(self._session, self._session.apply(op, [self._held], **attributes), [self])

    def _update(self, op: str, other: Any) -> Tensor:
        """Does ``+=`` and its like. As in NumPy, the result must be of the tensor's shape and kind of number."""
        name = self._held.dtype
        op, result, (_, operand) = _promotion.plan(op, [self._held, unwrapped(other)])
        if not np.can_cast(_dtypes.NUMPY[result], _dtypes.NUMPY[name], "same_kind") and name in _dtypes.INTEGERS:
            raise DTypeError(f"the tensor holds {name}, and the result is {result}; convert it with astype() first")
        operand = _promotion.right_operand(self._session, op, operand, result)
        if op == "MatMul":
            keeps_columns = len(operand.shape) > 1 and operand.shape[-1:] == self.shape[-1:]
            if not keeps_columns or not _indexing.broadcasts(operand.shape[:-2], self.shape[:-2]):
                raise ShapeError(f"the product does not have the shape {self.shape}; use @ in place of @=")
        elif not _indexing.broadcasts(operand.shape, self.shape):
            raise ShapeError(f"values of shape {operand.shape} do not fit in a tensor of shape {self.shape}")
        _views.check_writable(self)
        self._held = self._session.update(self._held, op, operand)
        self._note_write([other])
        return self

    def _note_write(self, sources: Iterable[Any]) -> None:
        """Every way to overwrite a tensor calls `_views.check_writable` before it, and this after it."""
        _views.note_write(self)
        if current.trace is not None:
            current.trace.note_sources(sources)
        if _autograd.tracked(sources):
            self._is_tracked = True

    def _gathered(self, axis: int, given: Any) -> Tensor:
        indices = operand_of(given)
        # An empty list has no type of its own, and NumPy's default for it is a float.
        is_empty_list = isinstance(given, list | tuple | range) and 0 in indices.shape
        if is_empty_list or dtype_of(indices) in ("i8", "i16", *_dtypes.UNSIGNED):
            indices = _promotion.converted(self._session, indices, "i64")
        if dtype_of(indices) not in ("i32", "i64"):
            raise DTypeError(f"indices are integers, not {dtype_of(indices)}; for a mask, use telegpu.where()")
        return computed(self._session, self._session.apply("Gather", [self._held, indices], axis=axis), [self])

    def _reshaped(self, extents: tuple[int, ...]) -> Tensor:
        return self._apply("Reshape", shape=extents, allowzero=0 in extents)

    def _axes(self, axis: Axes) -> tuple[int, ...]:
        given = range(self.ndim) if axis is None else _indexing.whole_numbers(axis)
        return tuple(_indexing.axis_in(each, self.ndim) for each in given)

    def _reduce(self, op: str, axis: Axes, keepdims: bool) -> Tensor:
        return self._apply(op, axes=self._axes(axis), keepdims=bool(keepdims), noop_with_empty_axes=True)

    def _cast(self, dtype: Any) -> Tensor:
        """The tensor itself, if no type is given or it has that type."""
        return self if dtype is None or _dtypes.name_of(dtype) == self._held.dtype else self.astype(dtype)

    def _widened(self, name: str) -> Tensor:
        return self._cast(name) if self._held.dtype in _dtypes.INTEGERS else self

    def _summable(self) -> Tensor:
        return self._widened("u64" if self._held.dtype in _dtypes.UNSIGNED else "i64")

    def _mirrored(self) -> Tensor:
        """Maps the values so that the largest becomes the least, without overflow."""
        if self._held.dtype == "bool":
            return self._apply("Not")
        return self._apply("BitwiseNot") if self._held.dtype in _dtypes.INTEGERS else -self


def computed(session: Session, held: Resident, sources: Iterable[Any]) -> Tensor:
    """The result of an operation for which NumPy gives a scalar in place of an array of no dimensions."""
    return _views.mark_scalar(Tensor(session, held, sources))


def is_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray | np.generic) or is_torch(value)


def operand_of(value: Any) -> Operand:
    return value._held if isinstance(value, Tensor) else as_array(value)


def unwrapped(value: Any) -> Any:
    """What a tensor holds, or else the value as it was given, since its own type matters to promotion."""
    return value._held if isinstance(value, Tensor) else value


def session_of(values: Sequence[Any]) -> Session:
    for value in values:
        if isinstance(value, Tensor):
            return value._session
    if current.session is None:
        raise RequestError("no operand is on a device; put one there with gpu.tensor()")
    return current.session


def promoted(session: Session, values: Sequence[Any], in_floats: bool = False) -> list[Operand]:
    """Converts the values to their common type."""
    name, operands = _promotion.common([unwrapped(value) for value in values])
    if in_floats:
        name = _dtypes.floating(name)
    return [_promotion.converted(session, operand, name) for operand in operands]


def combine(op: str, *values: Any, in_floats: bool = False, **attributes: Any) -> Tensor:
    """Applies an operation whose operands share one type."""
    session = session_of(values)
    return computed(session, session.apply(op, promoted(session, values, in_floats), **attributes), values)


def arithmetic(op: str, a: Any, b: Any) -> Tensor:
    """Applies an elementwise operation of two operands, by NumPy's rules for it."""
    session = session_of((a, b))
    op, name, (left, right) = _promotion.plan(op, [unwrapped(a), unwrapped(b)])
    operands = [_promotion.converted(session, left, name), _promotion.right_operand(session, op, right, name)]
    # The device multiplies far more quickly than it raises to a power that it learns only at the launch.
    if op == "Pow" and isinstance(right, int | float):
        if right == 2:
            op = "Mul"
            operands[1] = operands[0]
        elif right == 3 and current.trace is not None:
            operands[1] = current.trace.constant(as_array(operands[1]))
    return computed(session, session.apply(op, operands), (a, b))


def factors(session: Session, a: Any, b: Any) -> list[Operand]:
    left = operand_of(a)
    right = operand_of(b)
    names = dtype_of(left), dtype_of(right)
    is_fit = names[0] == names[1] or names[0] in _dtypes.FP8 and names[1] in _dtypes.FP8
    return [left, right] if is_fit else promoted(session, [a, b])


def matmul(a: ArrayLike, b: ArrayLike) -> Tensor:
    """The product ``a @ b``, as ``numpy.matmul`` has it, but int8 gives i32. `Client.gemm` has more settings."""
    session = session_of((a, b))
    left, right = factors(session, a, b)
    if current.trace is not None:
        return computed(session, current.trace.record("MatMul", [left, right], {}), (a, b))
    return computed(session, session.lease.queue_gemm([session.to_queue(left), session.to_queue(right)], None), (a, b))
