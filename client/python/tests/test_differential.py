"""Seeded random cases give NumPy's value and type, or an error of telegpu's. TELEGPU_TEST_CASES asks for more of them."""

import os
import random
import warnings

import numpy as np
import pytest
import telegpu

CASES = int(os.environ.get("TELEGPU_TEST_CASES", "300"))
DTYPES = [np.bool_, np.int8, np.int32, np.int64, np.float16, np.float32, np.float64]
SHAPES = [(), (), (0,), (1,), (3,), (3,), (0, 3), (3, 0), (1, 3), (3, 1), (3, 3), (3, 3), (2, 1, 3)]
NUMBERS = [False, True, 0, 1, 2, -1, 5, 300, 2**40, 2**70, 0.0, 0.5, -2.5, 1e10, float("inf"), float("nan")]

# `a` is a tensor. `b` and `c` are tensors, arrays, NumPy's scalars or Python's numbers.
EXPRESSIONS = """
a + b; b + a; a - b; b - a; a * b; a / b; b / a; a ** b; b ** a; a @ b; b @ a; np.dot(a, b); a & b; b | a; -a; +a; ~a; abs(a)
a < b; b <= a; a > b; a >= b; a == b; b != a; np.maximum(a, b); np.minimum(b, a); np.logical_or(a, b); np.logical_not(a)
np.clip(a, b, c); np.clip(a, b, None); np.clip(a, None, b); np.where(a, b, c); np.where(b, a, c); np.square(a)
np.exp(a); np.log(a); np.sqrt(a); np.sin(a); np.cos(a); np.tanh(a); np.floor(a); np.ceil(a); a.astype(bool); a.astype(floats)
a.sum(axes, keepdims=keep); a.mean(axes, keepdims=keep); a.max(axes, keepdims=keep); a.min(axes, keepdims=keep)
a.argmax(axis, keepdims=keep); a.argmin(axis, keepdims=keep); a.cumsum(axis); a.sum(axes, np.float64)
a.reshape(shape); a.transpose(axes); a.T; a.mT; a.swapaxes(0, axis or 0); np.broadcast_to(a, shape); np.expand_dims(a, axes or 0)
np.concatenate([a, b], axis); np.stack([b, a], axis or 0); np.split(a, 3, axis or 0)[-1]; np.split(a, [2, 1])[2]
a[key]; a[key, ...]; a[..., key]; a[None, key]; a[key, other_key]
a.__iadd__(b); a.__isub__(b); a.__imul__(b); a.__itruediv__(b); a.__ipow__(b); a.__iand__(b); a.__imatmul__(b)
""".strip()
EXPRESSIONS = [each.strip() for each in EXPRESSIONS.replace("\n", ";").split(";")]
KEYS = [0, -1, 3, None, slice(1, None), slice(None, None, -2), [], [0], [-1, 0], [[0]], np.array(0), True, [True], 0.0]


def random_array(generator, dtypes=DTYPES):
    dtype = generator.choice(dtypes)
    if dtype is np.bool_:
        pool = [False, True]
    elif np.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)
        pool = [0, 1, 2, 3, 7] * 2 + generator.choice([[], [max(-3, limits.min), limits.min, limits.max - 2]])
    else:
        pool = [0.0, -0.0, 1.0, 0.3, -1.5, 2.5, 7.0] * 2 + generator.choice([[], [np.inf, -np.inf, np.nan, 6e4]])
    shape = generator.choice(SHAPES)
    return np.array([generator.choice(pool) for _ in range(int(np.prod(shape)))], dtype).reshape(shape)


def random_operand(generator):
    """A value, and whether it goes to the device first."""
    kind = generator.choice(["tensor", "tensor", "array", "number", "scalar"])
    if kind == "number":
        return generator.choice(NUMBERS), False
    array = random_array(generator)
    return (array.dtype.type(2) if kind == "scalar" else array), kind == "tensor"


def outcome(function, refusals):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return np.asarray(function())
        except refusals as error:
            return error


def is_close(actual, expected):
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    tolerance = 8 * float(np.finfo(expected.dtype).eps)
    return np.allclose(actual.astype(float), expected.astype(float), rtol=tolerance, atol=tolerance, equal_nan=True)


def reference(expression, names):
    """NumPy's result, apart from where the manual departs from it, and where NumPy departs from itself."""
    a, b = names["a"], names["b"]
    if ("@" in expression or "dot" in expression) and np.result_type(a, np.asarray(b)) == np.int8:
        names = {**names, "a": a.astype(np.int32)}
    # NumPy takes a square root for the power 0.5, and only for some operands, which changes the result for -inf.
    if ("**" in expression or "ipow" in expression) and np.any(np.equal(b, 0.5)):
        a[a == -np.inf] = np.inf if a.dtype.kind == "f" else 0
    return eval(expression, {**names, "a": names["a"].copy()})


def way(gpu, name):
    """Calls a function as it is, or as a graph."""
    return (lambda function: function) if name == "eager" else gpu.graph(frozen=name == "frozen")


@pytest.mark.parametrize("mode", ["eager", "recorded", "frozen"])
def test_operations(gpu, mode):
    differences, agreed = [], 0
    for case in range(CASES):
        generator = random.Random(f"{mode} {case}")
        expression = generator.choice(EXPRESSIONS)
        operands = {
            "a": (random_array(generator), True),
            "b": random_operand(generator),
            "c": random_operand(generator),
        }
        names = {
            "axis": generator.choice([None, 0, -1, 1]),
            "axes": generator.choice([None, 0, -1, 1, (), (0, 1), (1, 0), (0, 0), (2, 0, 1)]),
            "keep": generator.choice([False, True]),
            "shape": generator.choice([(), -1, 3, (0,), (3, -1), (0, -1), (-1, -1), (3, 3), (3, 0), (2, 3, 3)]),
            "floats": generator.choice(DTYPES[4:]),
            "key": generator.choice(KEYS),
            "other_key": generator.choice(KEYS),
            **{name: value for name, (value, _) in operands.items()},
        }
        expected = outcome(lambda: reference(expression, {"np": np, **names}), Exception)  # noqa: B023
        tensors = {name: gpu.tensor(value) for name, (value, is_sent) in operands.items() if is_sent}
        function = way(gpu, mode)(lambda **given: eval(expression, {"np": np, **names, **given}))  # noqa: B023
        actual = outcome(lambda: function(**tensors), (telegpu.Error, np.exceptions.AxisError))  # noqa: B023
        if isinstance(actual, Exception):
            assert getattr(actual, "reason", None) not in ("INTERNAL", "UNKNOWN"), (expression, names)
        elif isinstance(expected, Exception) or not is_close(actual, expected):
            differences.append(f"{expression} gives {actual!r}, not {expected!r}, with {names}")
        else:
            agreed += 1
    assert not differences, "\n".join(differences)
    assert agreed > CASES / 2


STATEMENTS = """
{0} = {1}[1:]; {0} = {1}[::-1]; {0} = {1}.T; {0} = {1}.reshape({1}.shape); {0}, {1} = np.split({1}, 2)
{0} = {1} * 2; {0} = {1}.copy(); {0} = {1}; {0} = {1}[[0]]; {0} += 1; {0} -= {1}; {0} *= {1}.sum(); {0} += {0}[::-1]
{0}[:] = {1}; {0}[:1] = {1}[-1:]; {0}[1:] = {0}[:-1]; {0}[-1] = 7; {0}[[0]] = 3; {0} -= {1} @ {0}.T / 999; {0}[:] = 2
""".strip()
STATEMENTS = [each.strip() for each in STATEMENTS.replace("\n", ";").split(";")]


def values_after(program, start, run):
    """The values of the program's variables, with an error in place of one that is refused."""
    variables = dict(zip("xyz", (start(np.arange(16.0).reshape(4, 4) + offset) for offset in range(3)), strict=True))
    run(lambda: exec(program, {"np": np}, variables))()  # noqa: S102
    return [outcome(lambda: variables[name], telegpu.Error) for name in "xyz"]  # noqa: B023


@pytest.mark.parametrize("mode", ["eager", "recorded"])
def test_programs_that_write_in_place(gpu, mode):
    agreed = 0
    for case in range(CASES // 3):
        generator = random.Random(f"{mode} {case}")
        program = "\n".join(line.format(*generator.sample("xyz", 2)) for line in generator.choices(STATEMENTS, k=5))
        try:
            expected = values_after(program, np.array, way(gpu, "eager"))
            actual = values_after(program, gpu.tensor, way(gpu, mode))
        except (ValueError, IndexError):
            continue
        for got, wanted in zip(actual, expected, strict=True):
            if not isinstance(got, telegpu.Error):
                assert is_close(got, wanted), program
                agreed += 1
    assert agreed > CASES / 3


@pytest.mark.parametrize("dtype", [np.float64, np.int32])
def test_writes_that_run_again_after_anothers_failure(gpu, dtype):
    def start(values):
        return gpu.tensor(values.astype(dtype))

    def beside_a_failure(function):
        def run():
            gpu.synchronize()
            failed = gpu.zeros(1)[gpu.tensor([5])]
            function()
            with pytest.raises(telegpu.OutOfRangeError):
                failed.wait()

        return run

    compared = 0
    for case in range(CASES // 3):
        generator = random.Random(f"again {dtype.__name__} {case}")
        program = "\n".join(line.format(*generator.sample("xyz", 2)) for line in generator.choices(STATEMENTS, k=9))
        try:
            expected = values_after(program, lambda values: values.astype(dtype), way(gpu, "eager"))
        except (ValueError, IndexError, TypeError):
            continue
        for got, wanted in zip(values_after(program, start, beside_a_failure), expected, strict=True):
            assert is_close(got, wanted), program
            compared += 1
    assert compared > CASES / 5
