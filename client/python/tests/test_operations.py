"""Each expression runs on NumPy's arrays, on tensors, and in a graph function, and all three agree."""

import math
import random as stdlib_random

import ml_dtypes
import numpy as np
import pytest
import telegpu
from numpy.testing import assert_allclose, assert_array_equal

# x and y are f32 4×6, v is an f64 6-vector, i is i32 4×6, and h is the NumPy array behind y.
EXPRESSIONS = """
x + y; x - v; x * i; x / y; i / 4; 3 - x; 2.5 * i; i * 3; 1 / x; x**2; 2**x; abs(x) ** y; i**2; -x; abs(i); ~i
x + h; h - x; h * i; h.T @ x; x @ h.T; x @ y.T; x @ v; v @ v; np.dot(x, v); np.float64(2) * x; x + [1, 2, 3, 4, 5, 6]
x < y; x <= 0; i > 0.5; h >= x; i == 2; i != 2; (x > 0) & (y > 0); (x > 0) | ~(y > 0); (x > 0) * y; (x > 0) + 1
x.sum(); x.sum(1); x.sum((0, -1), keepdims=True); x.sum(()); i.sum(0); (x > 0).sum(); x.mean(-1); i.mean(); x.sum().sum()
x.max(); i.max(0); x.min(1, keepdims=True); i.min(); x.argmax(); x.argmax(1); i.argmin(0); x.argmin(keepdims=True)
x.cumsum(); i.cumsum(1); np.sum(x, axis=0); np.mean(x); np.max(x, 1); np.reshape(x, (3, 8)); np.transpose(x)
x.T; x.reshape(2, -1, 3); x.reshape((2, 2, 6)).transpose(1, -1, 0); x.reshape(2, 3, 4).mT; x.swapaxes(0, 1); x.transpose(np.array([1, 0])); x[:0].reshape(3, 0)
x.astype(np.float16); x.astype(np.int32); i.astype(bool); x.astype(ml_dtypes.bfloat16) * 2; x.copy()
x[1]; x[-1, 2]; x[:, 1:5:2]; x[::-1]; x[..., None]; x[None, 2, ::-2]; x[3:1]; x[[3, 0, -1]]; x[1:, [[0], [5]]]; x[:, i[0]]; x[...]
np.exp(x); np.log(abs(x)); np.sqrt(abs(i)); np.sin(x); np.cos(x); np.tanh(x); np.floor(x); np.ceil(x); np.square(i)
np.maximum(x, 0); np.minimum(x, v); np.clip(x, -0.5, 0.5); np.clip(i, None, 1); np.where(x > 0, x, 0); np.where(i, 1.5, y)
np.concatenate([x, h, y], axis=-1); np.stack([x, h], 1); np.split(x, 3, 1)[2]; np.split(x, [1, 3])[1]; np.broadcast_to(v, (2, 6))
np.clip(x, a_min=-0.5, a_max=0.5); np.clip(x, min=0); np.clip(a=x, max=v); np.transpose(x, axes=(1, 0)); np.reshape(x, shape=(3, 8))
np.reshape(x, -1, order="C"); np.swapaxes(x, axis1=0, axis2=1); np.expand_dims(a=x, axis=(0, 2)); np.copy(x, order="K"); +x
np.sum(a=x, axis=1, out=None); np.sum(i, 0, np.float32); np.mean(x, dtype=np.float64); np.cumsum(i, axis=0, dtype=np.int32); np.amax(x)
np.split(x, indices_or_sections=2)[1]; np.stack(arrays=[x, y]); np.concatenate([x, v], axis=None); np.broadcast_to(array=v, shape=(2, 6))
x[[]]; x[:, []]; x[np.int8([1])]; np.logical_and(x, i); np.logical_not(i); np.astype(x, np.int32); x * np.uint8([3]); x - np.int16(3)
np.floor(i.astype(np.int64) + 2**60) - 2**60; np.ceil(i); abs(i) ** abs(i); (x > 0) + (y > 0); (x > 0) < (y > 0); (x > 0).argmax(1)
"""


def agree(actual, expected):
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert_allclose(actual.numpy().astype(float), expected.astype(float), rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("expression", [each.strip() for each in EXPRESSIONS.strip().replace("\n", ";").split(";")])
def test_as_numpy(gpu, random, expression):
    arrays = random(4, 6), random(4, 6), random(6, dtype=np.float64), (random(4, 6) * 2).astype(np.int32)
    function = eval(f"lambda x, y, v, i: {expression}", {"np": np, "ml_dtypes": ml_dtypes, "h": arrays[1]})
    tensors = [gpu.tensor(array) for array in arrays]
    agree(function(*tensors), function(*arrays))
    agree(telegpu.graph(function)(*tensors), function(*arrays))
    agree(telegpu.graph(function, frozen=True)(*tensors), function(*arrays))


def test_the_parts_of_a_network(gpu, random):
    x, scale, bias = random(2, 2, 5, 8, dtype=float), random(8, dtype=float), random(8, dtype=float)
    t, erf = gpu.tensor(x), np.vectorize(math.erf)

    def softmax(x):
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)

    agree(telegpu.relu(t), np.maximum(x, 0))
    agree(telegpu.sigmoid(t), 1 / (1 + np.exp(-x)))
    agree(telegpu.erf(t), erf(x))
    agree(telegpu.gelu(t), x * (1 + erf(x / math.sqrt(2))) / 2)
    agree(telegpu.gelu(t, "tanh"), x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2)
    agree(telegpu.softmax(t), softmax(x))
    centred = x - x.mean(-1, keepdims=True)
    agree(telegpu.layer_norm(t, scale, bias), centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + bias)
    agree(telegpu.rms_norm(t, scale, epsilon=0.5), x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5) * scale)
    scores, seen = x @ x.swapaxes(-1, -2), np.tri(5, dtype=bool)
    agree(telegpu.attention(t, t, x, causal=True), softmax(np.where(seen, scores / math.sqrt(8), -np.inf)) @ x)
    agree(telegpu.attention(t, t, t, seen.T, scale=0.1), softmax(np.where(seen.T, scores / 10, -np.inf)) @ x)
    is_own = np.equal.outer([0, 0, 1, 1, 1], [0, 0, 1, 1, 1])
    packed = telegpu.packed_attention(t, t, t, [2, 0, 3], max_length=3, causal=True, scale=0.1)
    agree(packed, softmax(np.where(seen & is_own, scores / 10, -np.inf)) @ x)


def test_topk_gives_what_a_stable_sort_gives(gpu, random):
    x = (random(300, 3) * 20).astype(np.int32)
    for run in (lambda function: function, telegpu.graph):
        for largest, order in [(True, np.argsort(-x, 0, kind="stable")), (False, np.argsort(x, 0, kind="stable"))]:
            values, positions = run(lambda t, largest=largest: telegpu.topk(t, 5, 0, largest=largest))(gpu.tensor(x))
            agree(positions, order[:5])
            agree(values, np.take_along_axis(x, order[:5], 0))
        with pytest.raises(telegpu.ShapeError, match="ask for 0 to 3"):
            run(lambda t: telegpu.topk(t, 4))(gpu.tensor(x))


def test_any_operation_by_name(gpu, random):
    x = random(4, 6)
    for run in (lambda function: function, telegpu.graph):
        agree(run(lambda t: telegpu.op("Clip", t, None, np.float32(0)))(gpu.tensor(x)), np.minimum(x, 0))
        agree(run(lambda t: telegpu.op("Reshape", t, np.array([3, 8])))(gpu.tensor(x)), x.reshape(3, 8))
        agree(run(lambda t: telegpu.op("Cast", t, to=np.float64))(gpu.tensor(x)), x.astype(float))
    with pytest.raises(telegpu.GraphError, match="Det.* is not an operation"):
        telegpu.op("Det", gpu.tensor(x))


def test_random_subscripts(gpu):
    choose, a = stdlib_random.Random(3).choice, np.arange(60).reshape(3, 4, 5)
    ends, tensor = [None, None, *range(-6, 7)], gpu.tensor(a)
    for _ in range(200):
        items = [
            choose([slice(choose(ends), choose(ends), choose([None, 1, 2, -1, -3, 9, -(2**70)]))] * 3 + [-2, 1, None])
            for _ in range(3)
        ]
        key = tuple(items[: choose([1, 2, 3])] + choose([[], [...]]))
        assert_array_equal(tensor[key].numpy(), a[key], strict=True, err_msg=str(key))


def test_updates_in_place(gpu, random):
    a, b = random(3, 3), random(3, dtype=np.float64)
    tensor = same = gpu.tensor(a)
    earlier, expected = tensor.copy(), a.copy()
    for each in (tensor, expected):
        each += b
        each *= 2
        each -= 1
        each /= 4
        each @= a
    agree(same, expected)
    agree(earlier, a)
    agree(tensor.assign(7), np.full((3, 3), 7, np.float32))
    agree(gpu.full((2, 1), -3, "i64"), np.full((2, 1), -3))


def test_numbers_and_rows(gpu):
    tensor = gpu.tensor([[1.5, 2], [3, 4]])
    assert (float(tensor[0, 0]), int(tensor.max()), bool(tensor.sum() > 11), len(tensor)) == (1.5, 4, False, 2)
    assert [np.asarray(row).tolist() for row in tensor] == [[1.5, 2], [3, 4]]
    assert f"{tensor.mean():.3f} {tensor[0, 0]} {tensor.argmax():03d}" == "2.625 1.5 003"
    assert round(tensor.mean(), 1) == 2.6 and tensor.tolist() == [[1.5, 2], [3, 4]]
    assert f"{tensor}" == repr(tensor) == f"<telegpu.Tensor float64 (2, 2) on {gpu.device}>"


@pytest.mark.parametrize(
    ("expression", "kind", "words"),
    [
        ("x @ x", telegpu.ShapeError, "2×3.*trans_"),
        ("x + x.T", telegpu.ShapeError, "do not broadcast"),
        ("x.reshape(4)", telegpu.ShapeError, "4"),
        ("x.assign(np.ones((4, 2, 3)))", telegpu.ShapeError, "do not fit"),
        ("x[:, :2].__imatmul__(np.ones(2, 'f4'))", telegpu.ShapeError, "in place of @="),
        ("bool(x)", ValueError, "not one number"),
        ("x[2]", IndexError, "index 2 is outside an axis"),
        ("x[0, 0, 0]", IndexError, "too many"),
        ("x.sum(2)", IndexError, "no axis 2"),
        ("(x[gpu.tensor([5])] + 1).numpy()", telegpu.OutOfRangeError, "depends on"),
        ("x[[5]]", IndexError, "index 5 is outside"),
        ("x[[0, 1], [0, 1, 2]]", IndexError, "broadcast together"),
        ("x[x[0] > 0]", IndexError, "mask has the shape"),
        ("x[x]", TypeError, "indices are integers"),
        ("x.reshape(-1, -1)", ValueError, "cannot be reshaped"),
        ("x[:0].reshape(0, 10**30)", ValueError, "too large"),
        ("telegpu.graph(lambda x: x[x > 0])(x)", telegpu.GraphError, "where"),
        ("x.astype('int8') + 300", TypeError, "cannot hold 300"),
        ("x.astype('i8')", TypeError, "int8.*int64"),
        ("gpu.zeros(2, 'i8')", TypeError, "int8.*int64"),
        ("telegpu.op('Cast', x, to='i8')", TypeError, "int8.*int64"),
        ("x.astype('i32').assign([2**32 + 5])", TypeError, "cannot hold 4294967301"),
        ("x.astype('i32').assign(x.astype('i64'))", TypeError, "astype"),
        ("x.astype(bool).assign(5)", TypeError, "cannot hold 5"),
        ("x.astype('f16').assign(1e6)", TypeError, "cannot hold"),
        ("gpu.tensor(x, 'i32')", TypeError, "astype"),
        ("gpu.full(2, [[1, 2]])", telegpu.ShapeError, "do not fit"),
        ("x.astype(bool).__iadd__(5)", TypeError, "holds bool"),
        ("x.astype('i32').__itruediv__(2)", TypeError, "holds i32"),
        ("x[:0].max()", ValueError, "empty axis"),
        ("x[:0].min(0)", ValueError, "empty axis"),
        ("x.astype('i64') ** -1", ValueError, "negative integer powers"),
        ("x.astype('i64').__ipow__([1, 1, -1])", ValueError, "negative integer powers"),
        ("(2 ** (x.astype('i32') - 1)).numpy()", ValueError, "negative integer powers"),
        ("telegpu.graph(lambda i: i ** (i - 1))(x.astype('i32')).wait()", ValueError, "negative integer powers"),
        ("x.transpose(())", ValueError, "name each once"),
        ("format(x, '.3f')", TypeError, "not one number"),
        ("np.reshape(x, 6, order='F')", TypeError, "order"),
        ("np.sum(x, where=x > 0)", TypeError, "where"),
        ("np.max(x, initial=0)", TypeError, "initial"),
        ("np.where(x)", TypeError, "both values"),
        ("x.astype('i32').assign(0.5)", TypeError, "convert"),
        ("x + 'a'", TypeError, "no type"),
        ("np.linalg.inv(x)", TypeError, r"numpy\(\)"),
        ("np.arctan(x)", TypeError, r"numpy\(\)"),
        ("telegpu.exp(np.ones(2))", ValueError, "no operand is on a device"),
    ],
)
def test_mistakes(gpu, expression, kind, words):
    x = gpu.zeros((2, 3))
    with pytest.raises(kind, match=words) as raised:
        eval(expression)
    assert isinstance(raised.value, telegpu.Error)
    assert (x + 1).sum().item() == 6


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
@pytest.mark.parametrize("number", [127, 300, -300, 2**40, 2**63, -(2**2000)], ids=lambda number: str(number)[:8])
def test_integers_compare_with_any_number(gpu, dtype, number):
    x = np.array([np.iinfo(dtype).min, 0, np.iinfo(dtype).max], dtype)
    for compare in (np.less, np.greater_equal, np.equal, np.not_equal):
        assert compare(gpu.tensor(x), number).tolist() == compare(x, number).tolist()
        assert compare(number, gpu.tensor(x)).tolist() == compare(number, x).tolist()


def test_one_integer_is_an_index(gpu):
    x = np.array([1.0, 3.0, 2.0])
    t = gpu.tensor(x)
    assert "abc"[t.argmax()] == "abc"[x.argmax()] and t[: t.argmax()].tolist() == x[: x.argmax()].tolist()
    assert x[gpu.tensor([1])].tolist() == x[[1]].tolist()
    for other in (t.max(), t.max() > 0, gpu.tensor([1])):
        with pytest.raises(TypeError, match="one integer"):
            "abc"[other]


def test_membership(gpu):
    for x in (np.arange(4.0).reshape(2, 2), np.zeros((0, 2)), np.array(2.0)):
        for value in (2.0, 7, [2, 9], None):
            assert (value in gpu.tensor(x)) == (value in x)


def test_the_advice_leads_to_numpys_result(gpu):
    t = gpu.tensor([5, 3])
    assert [(t & 6).tolist(), (8 | t).tolist()] == [[5 & 6, 3 & 6], [8 | 5, 8 | 3]]
    with pytest.raises(telegpu.DTypeError, match=r"astype\(\)"):
        t.astype("f32") & t
    with pytest.raises(telegpu.DTypeError, match=r"no numpy\.linalg\.norm"):
        np.linalg.norm(t)


@pytest.mark.parametrize("compare", [np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal])
def test_u64_and_i64_are_compared_exactly(gpu, compare):
    unsigned, signed = np.uint64([[0], [2**53 + 1], [2**64 - 1]]), np.int64([-1, 0, 2**53, 2**53 + 1])
    assert compare(gpu.tensor(unsigned), signed).tolist() == compare(unsigned, signed).tolist()
    assert compare(gpu.tensor(signed), gpu.tensor(unsigned)).tolist() == compare(signed, unsigned).tolist()
