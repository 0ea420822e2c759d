"""NumPy's rules for the type in which an operation computes, and the conversion of its operands to that type."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from . import _dtypes
from ._arrays import Operand, as_array, dtype_of
from ._errors import _EXPONENT_CHECK, _NEGATIVE_POWER, DTypeError, RequestError
from ._native import Handle
from ._session import Session

# Python's own numbers have no type until they meet the other operands.
Untyped: TypeAlias = Operand | bool | int | float
_NUMBERS = (bool, int, float)

_ON_BOOLEANS = {"Add": "Or", "Mul": "And", "Max": "Or", "Min": "And"}
_ORDERINGS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_COMPARISONS = ("Equal", *_ORDERINGS)
_BOOLEANS_AS_NUMBERS = ("Pow", *_ORDERINGS)


def common(values: Sequence[Any]) -> tuple[str, list[Untyped]]:
    """The type that the values promote to, and each of them as a number or an operand."""
    operands: list[Untyped] = []
    numbers = []
    names = []
    for value in values:
        if type(value) in _NUMBERS:
            operands.append(value)
            numbers.append(value)
        else:
            operand = value if isinstance(value, Handle) else as_array(value)
            operands.append(operand)
            names.append(dtype_of(operand))
    return _dtypes.common(names, numbers), operands


def plan(op: str, values: Sequence[Any]) -> tuple[str, str, list[Untyped]]:
    """The operation that does what NumPy's operator does to these values, the type in which it computes, and them."""
    name, operands = common(values)
    if op in ("And", "Or") and name != "bool":
        if name not in _dtypes.INTEGERS:
            raise DTypeError(f"& and | take only booleans and integers, and not {name}; convert with astype()")
        op = f"Bitwise{op}"
    if op in _COMPARISONS and any(_is_beyond(each, operands) for each in operands):
        # Every integer of the type compares with such a number as it does with infinity.
        name = "f64"
        operands = [(math.inf if each > 0 else -math.inf) if type(each) is int else each for each in operands]
    elif op == "Div" and name in _dtypes.INTEGERS:
        name = "f64"
    elif name == "bool" and op in _BOOLEANS_AS_NUMBERS:
        name = "i8"
    elif name == "bool":
        op = _ON_BOOLEANS.get(op, op)
    return op, name, operands


def compared_exactly(session: Session, op: str, operands: Sequence[Untyped]) -> Handle | None:
    """Compares u64 with signed integers, whose common type f64 would round them. For any other case it gives None."""
    names = [None if isinstance(each, int | float) else dtype_of(each) for each in operands]
    if op not in _COMPARISONS or "u64" not in names or not {"i8", "i16", "i32", "i64"}.intersection(names):
        return None
    signed = 1 - names.index("u64")
    is_negative = session.apply("Less", [converted(session, operands[signed], "i64"), np.array(0, np.int64)])
    if_negative = np.array(op.startswith("Greater" if signed else "Less"))
    otherwise = session.apply(op, [converted(session, each, "u64") for each in operands])
    return session.apply("Where", [is_negative, if_negative, otherwise])


def _is_beyond(number: Untyped, operands: Sequence[Untyped]) -> bool:
    """Whether it is a Python integer outside the range of an operand's integer type."""
    if type(number) is not int:
        return False
    names = [dtype_of(each) for each in operands if not isinstance(each, int | float)]
    ranges = [np.iinfo(_dtypes.NUMPY[name]) for name in names if name in _dtypes.INTEGERS[1:]]
    return any(not limits.min <= number <= limits.max for limits in ranges)


def converted(session: Session, operand: Untyped, name: str) -> Operand:
    if isinstance(operand, np.ndarray):
        return operand.astype(_dtypes.NUMPY[name], copy=False)
    if isinstance(operand, Handle):
        return session.cast(operand, name)
    try:
        return np.array(operand if name in _dtypes.INTEGERS else float(operand), _dtypes.NUMPY[name])
    except OverflowError:
        raise DTypeError(f"{name} cannot hold {operand}; convert the tensor to a wider type") from None


def right_operand(session: Session, op: str, operand: Untyped, name: str) -> Operand:
    """Converts the operand, and refuses a negative exponent of an integer, for which the device would give 0."""
    result = converted(session, operand, name)
    if op != "Pow" or name not in _dtypes.INTEGERS:
        return result
    if isinstance(result, np.ndarray):
        if (result < 0).any():
            raise RequestError(_NEGATIVE_POWER)
        return result
    # Only the device knows these exponents. A negative one becomes an index out of range, which fails the launch.
    zero = np.zeros(1, _dtypes.NUMPY[name])
    indices = session.cast(session.apply("Less", [result, zero.reshape(())]), "i32")
    return session.apply("Add", [result, session.apply("Gather", [zero, indices], _EXPONENT_CHECK)])


def kept_whole(session: Session, values: Handle, name: str) -> Handle:
    """Converts values on the device. They cannot be looked at without waiting, so their type decides whether they fit."""
    if not _dtypes.holds(name, values.dtype):
        raise DTypeError(f"{name} cannot hold every value of {values.dtype}; convert them with astype() first")
    return session.cast(values, name)


def assigned(session: Session, values: Any, name: str) -> Operand:
    """Converts values that are to be stored in a tensor of this type. It may round a float, and lose nothing else."""
    if isinstance(values, Handle):
        return kept_whole(session, values, name)
    # A Python integer may be too large for any of NumPy's integer types, and yet fit a float.
    is_float = name not in _dtypes.INTEGERS
    array = as_array(converted(session, values, "f64") if is_float and type(values) is int else values)
    if not is_float and array.size and dtype_of(array) not in _dtypes.INTEGERS:
        raise DTypeError(f"the tensor holds {name}, and the values are {dtype_of(array)}; convert them first")
    return as_array(array, name)


def stored(session: Session, values: Any, name: str) -> Operand:
    """Converts values as NumPy does when they are assigned to a subscript, which also cuts off a fraction."""
    if isinstance(values, Handle):
        return session.cast(values, name)
    if isinstance(values, np.integer | np.floating):
        values = values.item()
    if type(values) not in (*_NUMBERS, list, tuple):
        return converted(session, as_array(values), name)
    try:
        return np.array(values, _dtypes.NUMPY[name])
    except (OverflowError, TypeError, ValueError) as error:
        raise DTypeError(f"the tensor holds {name}, and cannot take these values: {error}") from None
