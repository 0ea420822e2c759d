"""Tensors on the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from . import _autograd, _dtypes, _indexing, _promotion
from ._arrays import Array, Operand, as_array, dtype_of, is_torch, receive, to_torch
from ._errors import DTypeError, Error, RequestError, ShapeError, _element_write, _rearranged_write, _scalar_state
from ._native import Handle
from ._session import Session, current, operation, refuse_while_tracing, step
from ._subscripts import Subscript

Axes = int | Sequence[int] | None
_Method = Callable[["Tensor", ArrayLike], "Tensor"]

# NumPy's own functions that stay on the device. `_numpy` fills it.
NUMPY_FUNCTIONS: dict[object, Callable[..., Any]] = {}


def _operator(op: str) -> tuple[_Method, _Method, _Method]:
    """The method, its reflection, and its form in place."""
    # Floats of one type need no promotion, and take a quicker way through these operators.
    quick = None if op in ("MatMul", "Pow", "And", "Or") else operation(op, (True, True), {})

    def compute(session: Session, a: Any, b: Any) -> Tensor:
        held = quick and session.tape.apply_to_floats(quick, unwrapped(a), unwrapped(b))
        if held is not None:
            return computed(session, held, (a, b))
        return matmul(a, b) if op == "MatMul" else arithmetic(op, a, b)

    def method(self: Tensor, other: Any) -> Tensor:
        return compute(self._session, self, other)

    def reflection(self: Tensor, other: Any) -> Tensor:
        return compute(self._session, other, self)

    def in_place(self: Tensor, other: Any) -> Tensor:
        if not self._is_scalar:
            return self._update(op, other)
        if current.trace is not None and self._held in current.trace.scalar_arguments:
            raise _scalar_state()
        return method(self, other)

    return method, reflection, in_place


class Tensor:
    """An array that lives on the device, from `Client.tensor`. It is freed when neither it nor a view of it is in use.

    Operations follow NumPy's broadcasting and type promotion, and take arrays and numbers too. They are recorded, and
    run together, so a failure on the device shows in the first `numpy` or `wait` that depends on it.

    Slices, transposes and reshapes are views where NumPy's are. Where NumPy gives a scalar, as for ``x.sum()``, ``+=``
    and its like make a new tensor.
    """

    __slots__ = ("__weakref__", "_base", "_has_gradient", "_held", "_is_scalar", "_origin", "_refusal", "_session")

    def __init__(self, session: Session, held: Handle, sources: Iterable[Any] = (), is_scalar: bool = False) -> None:
        self._held = held
        self._session = session
        self._is_scalar = is_scalar
        # A view has the tensor that it was taken from here, whose next three attributes count for it too.
        self._base: Tensor | None = None
        self._refusal: Callable[[], Error] | None = None
        # What a number on the device picks is a copy, where NumPy has a view. So its writes go back to their origin.
        self._origin: tuple[Tensor, Subscript] | None = None
        self._has_gradient = bool(_autograd.tracked(sources))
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
        refuse_while_tracing("read values")
        return receive(self._session.lease.download([self._held])[0])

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
        """Waits for the operation that last wrote the tensor, and raises its error."""
        refuse_while_tracing("wait")
        self._session.lease.wait(self._held)
        return self

    def assign(self, values: ArrayLike) -> Tensor:
        """Overwrites the tensor with values that broadcast to it. They may be rounded, and must lose nothing else."""
        self._prepare_write()
        source = _promotion.assigned(self._session, unwrapped(values), self._held.dtype)
        if not _indexing.broadcasts(source.shape, self.shape):
            raise ShapeError(f"values of shape {source.shape} do not fit in a tensor of shape {self.shape}")
        self._session.write(self._held, source)
        self._note_write([values])
        return self

    def astype(self, dtype: Any) -> Tensor:
        """Converts the values to another type, as ONNX's ``Cast`` does."""
        return self._converted("Cast", to=_dtypes.name_of(dtype))

    def copy(self) -> Tensor:
        """Another tensor with these values."""
        return self._converted("Identity")

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """Gives the values another shape. One extent may be -1. It is a view unless the elements must move."""
        extents = _indexing.new_shape(self.shape, shape)
        trace = current.trace
        if trace and self._owner._held in trace.rearranged and _indexing.regroups(self.shape, extents):
            result = self._derived("Reshape", shape=extents, allowzero=True)
            result._refusal = _rearranged_write
            return result
        if self._held.reshaped(extents) is None:
            return self._derived("Reshape", shape=extents, allowzero=True)
        return self._view(lambda held: self._session.reshaped(held, extents))

    def transpose(self, *axes: int | Sequence[int] | None) -> Tensor:
        """Puts the axes in this order, or reverses them."""
        is_reversal = not axes or (len(axes) == 1 and axes[0] is None)
        order = range(self.ndim)[::-1] if is_reversal else _indexing.whole_numbers(axes)
        if len(order) != self.ndim:
            raise ShapeError(f"{len(order)} axes were given for a tensor of {self.ndim} dimensions; name each once")
        return self._view(lambda held: held.permuted([_indexing.axis_in(axis, self.ndim) for axis in order]))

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
            return self.reshape(-1).argmax(0).reshape((1,) * self.ndim if keepdims else ())
        numbers = self._cast(np.int8) if self._held.dtype == "bool" else self
        return numbers._apply("ArgMax", axis=_indexing.axis_in(axis, self.ndim), keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """The first position of the least value along an axis, or among all elements."""
        return self._mirrored().argmax(axis, keepdims=keepdims)

    def cumsum(self, axis: int | None = None, dtype: Any = None) -> Tensor:
        """Running sums along an axis, or over all elements."""
        if axis is None:
            return self.reshape(-1).cumsum(0, dtype)
        sums = self._cast(dtype)._summable()._apply("CumSum", axis=_indexing.axis_in(axis, self.ndim))
        return sums._cast(dtype)

    def __getitem__(self, key: Any) -> Tensor:
        """Takes what NumPy takes. A mask on the device waits, since its values decide the result's shape."""
        if view := self._held.subscript(key):
            return self._sharing(view)
        base = self._viewable()
        subscript = base._subscript(key)
        if subscript.is_view and not subscript.is_element:
            return base._sharing(subscript.view)
        held = self._session.copy(subscript.view) if subscript.is_view else subscript.gather()
        result = computed(self._session, held, [self])
        if result._is_scalar:
            result._refusal = _element_write
        elif not any(map(_is_index_array, key if isinstance(key, tuple) else [key])):
            result._origin = base, subscript
        return result

    def __setitem__(self, key: Any, values: ArrayLike) -> None:
        """Overwrites a part with values that broadcast to it, and converts them as NumPy does."""
        if self._is_scalar:
            raise DTypeError(
                "a computed number is a scalar, as in NumPy, and has no parts; make an array of it with np.copy()"
            )
        self._prepare_write()
        source = _promotion.stored(self._session, unwrapped(values), self._held.dtype)
        view = self._held.subscript(key)
        if view and source.shape == view.shape:
            self._session.write(view, source)
        else:
            self._subscript(key).write(source)
        self._note_write([values])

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
        place = "in a graph function" if self._held.awaits_function else f"on {self.device}"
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

    @property
    def _is_tracked(self) -> bool:
        """Whether its memory holds anything that was computed from a PyTorch tensor which requires a gradient."""
        return self._owner._has_gradient

    @property
    def _owner(self) -> Tensor:
        return self if self._base is None else self._base

    def _viewable(self) -> Tensor:
        """A scalar never changes, so it shares its memory with nothing."""
        return self._derived("Identity") if self._is_scalar else self

    def _sharing(self, held: Handle) -> Tensor:
        view = Tensor(self._session, held)
        view._base = self._owner
        view._refusal = None if self._base is None else self._refusal
        return view

    def _view(self, take: Callable[[Handle], Handle]) -> Tensor:
        base = self._viewable()
        view = base._sharing(take(base._held))
        view._is_scalar = self._is_scalar and not view.shape
        return view

    def _subscript(self, key: Any) -> Subscript:
        items = key if isinstance(key, tuple) else (key,)
        return Subscript(self._session, self._held, tuple(map(unwrapped, items)))

    def _apply(self, op: str, **attributes: Any) -> Tensor:
        return computed(self._session, self._session.apply(op, [self._held], **attributes), [self])

    def _converted(self, op: str, **attributes: Any) -> Tensor:
        """As in NumPy, a copy of a scalar is a scalar, and a copy of an array is an array."""
        return self._apply(op, **attributes) if self._is_scalar else self._derived(op, **attributes)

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
        self._prepare_write()
        steps = [step(op, [None, operand])]
        if result != name or op == "MatMul":
            steps = [step("Cast", [None], to=result), *steps, step("Cast", [None], to=name)]
        self._session.update(self._held, steps)
        self._note_write([other])
        return self

    def _prepare_write(self) -> None:
        """Every way to overwrite a tensor calls this before it, and `_note_write` after it."""
        self._held.check_writable()
        if refusal := self._refusal or self._owner._refusal:
            raise refusal()
        if self._owner._origin:
            base, subscript = self._owner._origin
            base._prepare_write()
            self._session.write(self._owner._held, subscript.gather())

    def _note_write(self, sources: Iterable[Any]) -> None:
        owner = self._owner
        if owner._origin:
            base, subscript = owner._origin
            subscript.write(owner._held)
            base._note_write(sources)
        owner._has_gradient |= bool(_autograd.tracked(sources))
        if current.trace is not None:
            current.trace.note_sources(sources)
            if not owner._held.awaits_function:
                current.trace.written[id(owner)] = owner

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


def computed(session: Session, held: Handle, sources: Iterable[Any]) -> Tensor:
    """The result of an operation for which NumPy gives a scalar in place of an array of no dimensions."""
    return Tensor(session, held, sources, not held.shape)


def _is_index_array(item: object) -> bool:
    if isinstance(item, Tensor):
        return not item._is_scalar or item._held.dtype == "bool"
    return isinstance(item, list | tuple | range | np.ndarray | bool | np.bool_) or is_torch(item)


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
    if current.trace is None:
        raise RequestError("no operand is on a device; put one there with gpu.tensor()")
    return current.trace.session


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
    if exact := _promotion.compared_exactly(session, op, [left, right]):
        return computed(session, exact, (a, b))
    operands = [_promotion.converted(session, left, name), _promotion.right_operand(session, op, right, name)]
    # The device multiplies far more quickly than it raises to a power that it learns only at the launch.
    if op == "Pow" and isinstance(right, int | float):
        if right == 2:
            op = "Mul"
            operands[1] = operands[0]
        elif right == 0.5:
            op = "Sqrt"
            del operands[1]
        elif right == 3 and current.trace is not None:
            op = "Mul"
            operands[1] = session.apply("Mul", [operands[0], operands[0]])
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
    return computed(session, session.apply("MatMul", factors(session, a, b)), (a, b))
