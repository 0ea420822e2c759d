"""Single layers with seeded random settings, against PyTorch in f64. It needs scripts/requirements-exports.txt."""

import random

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
import torchvision
from conftest import Refused
from onnx import helper
from torch.nn import functional as F

# The type, and how far an element may be off, as a share of the largest one.
FLOATS = {"f32": (np.float32, 2e-5), "f16": (np.float16, 2e-3), "bf16": (ml_dtypes.bfloat16, 2e-2)}


class Layers:
    """Gathers many layers into one model, each with the result that it must give."""

    def __init__(self, seed, precision="f32", opset=22):
        self.random, self.values = random.Random(seed), np.random.default_rng(seed)
        (self.dtype, self.tolerance), self.opset = FLOATS[precision], opset
        self.nodes, self.inputs, self.weights, self.expected = [], {}, [], {}

    def given(self, array, is_weight=False):
        name = f"x{len(self.inputs) + len(self.weights)}"
        if is_weight:
            self.weights.append(onnx.numpy_helper.from_array(array, name))
        else:
            self.inputs[name] = array
        return name

    def floats(self, *shape, scale=1.0, is_weight=False):
        array = np.asarray(self.values.standard_normal(shape) * scale).astype(self.dtype)
        return self.given(array, is_weight), torch.tensor(array.astype(np.float64))

    def constant(self, values, dtype=np.int64):
        return self.given(np.array(values, dtype), is_weight=True)

    def op(self, op, *inputs, results=1, **attributes):
        names = [f"{op}{len(self.nodes)}.{result}" for result in range(results)]
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names[0] if results == 1 else names

    def expect(self, name, values):
        self.expected[name] = values.detach().numpy() if isinstance(values, torch.Tensor) else values

    def model(self):
        def declared(name, array):
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)

        inputs = [declared(name, array) for name, array in self.inputs.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.expected]
        graph = helper.make_graph(self.nodes, "layers", inputs, outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)])

    def check(self, desk, *flags):
        results = desk.run(self.model(), self.inputs, *flags)
        makers = {name: helper.printable_node(node) for node in self.nodes for name in node.output}
        for name, expected in self.expected.items():
            assert results[name].shape == expected.shape, makers[name]
            if expected.dtype.kind == "f":
                error = self.tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=0)
                np.testing.assert_allclose(results[name].astype(float), expected, 0, error, err_msg=makers[name])
            else:
                np.testing.assert_array_equal(results[name], expected, makers[name])

    def each(self, rank, *choices):
        return [self.random.choice(choices) for _ in range(rank)]


pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("precision", FLOATS)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions_with_what_follows_them(desk, rank, precision):
    m = Layers(rank, precision)
    for _ in range(20):
        groups, channels, filters = m.random.choice(
            [(1, 3, 8), (1, 16, 24), (1, 5, 7), (2, 8, 8), (16, 1, 1), (3, 1, 2)]
        )
        taps, strides, dilations = m.each(rank, 1, 2, 3, 3), m.each(rank, 1, 1, 2, 3), m.each(rank, 1, 1, 2)
        before, after = m.each(rank, 0, 1, 2), m.each(rank, 0, 1, 2)
        x, X = m.floats(m.random.randint(1, 3), groups * channels, *m.each(rank, 6, 7, 9))
        b, B = m.floats(groups * filters, is_weight=True) if m.random.random() < 0.7 else ("", None)
        settings = {"strides": strides, "dilations": dilations, "group": groups, "pads": before + after}
        if m.random.random() < 0.3:
            extra = [m.random.randrange(stride) for stride in strides]
            w, W = m.floats(groups * channels, filters, *taps, scale=0.3, is_weight=m.random.random() < 0.5)
            y = m.op("ConvTranspose", x, w, b, output_padding=extra, **settings)
            Y = getattr(F, f"conv_transpose{rank}d")(X, W, B, strides, 0, extra, groups, dilations)
            Y = Y[(..., *(slice(start, -end or None) for start, end in zip(before, after, strict=True)))]
        else:
            w, W = m.floats(groups * filters, channels, *taps, scale=0.3, is_weight=m.random.random() < 0.5)
            y = m.op("Conv", x, w, b, **settings)
            padded = F.pad(X, [pad for pair in zip(before[::-1], after[::-1], strict=True) for pad in pair])
            Y = getattr(F, f"conv{rank}d")(padded, W, B, strides, 0, dilations, groups)
        if m.random.random() < 0.5:
            z, Z = m.floats(*Y.shape)
            y, Y = m.op("Add", y, z), Y + Z
        m.expect(*((m.op("Relu", y), Y.relu()) if m.random.random() < 0.5 else (y, Y)))
    m.check(desk)


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_pools_norms_and_resizing_between_convolutions(desk, precision):
    """They follow a convolution, so they are computed with the channels last."""
    m = Layers(4, precision)
    for _ in range(4):
        x, X = m.floats(2, 8, *m.each(2, 9, 12, 15))
        w, W = m.floats(8, 8, 1, 1, scale=0.3, is_weight=True)
        x, X = m.op("Conv", x, w), F.conv2d(X, W)
        taps, strides, ceil = m.each(2, 2, 3), m.each(2, 1, 2), m.random.random() < 0.5
        window = {"kernel_shape": taps, "strides": strides, "pads": [1] * 4, "ceil_mode": ceil}
        m.expect(m.op("MaxPool", x, **window), F.max_pool2d(X, taps, strides, 1, ceil_mode=ceil))
        for counts in [False, True]:
            m.expect(
                m.op("AveragePool", x, count_include_pad=counts, **window),
                F.avg_pool2d(X, taps, strides, 1, ceil, counts),
            )
        m.expect(m.op("GlobalAveragePool", x), X.mean((2, 3), keepdim=True))
        (scale, SCALE), (shift, SHIFT) = m.floats(8), m.floats(8)
        m.expect(m.op("InstanceNormalization", x, scale, shift), F.instance_norm(X, weight=SCALE, bias=SHIFT))
        m.expect(m.op("GroupNormalization", x, scale, shift, num_groups=2), F.group_norm(X, 2, SCALE, SHIFT))
        size = m.each(2, 5, 16, 23)
        sizes = m.constant([2, 8, *size])
        nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        m.expect(m.op("Resize", x, "", "", sizes, **nearest), F.interpolate(X, size))
        for mode, name in [("linear", "bilinear"), ("cubic", "bicubic")]:
            m.expect(m.op("Resize", x, "", "", sizes, mode=mode), F.interpolate(X, size, mode=name))
        for mode, name in [("constant",) * 2, ("reflect",) * 2, ("edge", "replicate"), ("wrap", "circular")]:
            m.expect(m.op("Pad", x, m.constant([0, 0, 1, 2, 0, 0, 3, 0]), mode=mode), F.pad(X, [2, 0, 1, 3], name))
        grid, GRID = m.floats(2, 5, 6, 2)
        outside = m.random.choice(["zeros", "border", "reflection"])
        m.expect(m.op("GridSample", x, grid, padding_mode=outside), F.grid_sample(X, GRID, padding_mode=outside))
        m.expect(m.op("DepthToSpace", x, blocksize=2, mode="CRD"), F.pixel_shuffle(X, 2))
        m.expect(m.op("Softmax", m.op("Concat", x, x, axis=1), axis=1), torch.cat([X, X], 1).softmax(1))
    m.check(desk)


def test_a_grid_may_point_infinitely_far_outside(desk):
    m = Layers(13)
    x, X = m.floats(1, 2, 5, 6)
    grid = np.array([[[[np.inf, 0.3], [-np.inf, np.inf], [0.1, -1e30]]]], np.float32)
    for outside in ["zeros", "border"]:
        for mode, name in [("nearest",) * 2, ("linear", "bilinear"), ("cubic", "bicubic")]:
            far = torch.tensor(grid.clip(-9, 9)).double()
            sampled = m.op("GridSample", x, m.given(grid), mode=mode, padding_mode=outside)
            m.expect(sampled, F.grid_sample(X, far, name, outside))
    m.check(desk)


def test_a_grid_that_a_convolution_predicts_keeps_its_digits_in_f16(desk):
    m = Layers(14)
    (x, X), (cues, CUES) = m.floats(1, 3, 200, 200), m.floats(1, 8, 20, 20)
    w, W = m.floats(2, 8, 1, 1, scale=0.2, is_weight=True)
    grid = m.op("Transpose", m.op("Conv", cues, w), perm=[0, 2, 3, 1])
    m.expect(m.op("GridSample", x, grid), F.grid_sample(X, F.conv2d(CUES, W).permute(0, 2, 3, 1)))
    m.tolerance = 2e-3
    m.check(desk, "--precision=f16")


def test_a_batch_norm_is_folded_into_the_convolution_that_nothing_else_reads(desk):
    m = Layers(5)
    for is_shared in [False, True]:
        (x, X), (w, W) = m.floats(2, 32, 6, 6), m.floats(48, 32, 3, 3, is_weight=True)
        y, Y = m.op("Conv", x, w), F.conv2d(X, W)
        (scale, SCALE), (shift, SHIFT), (mean, MEAN) = (m.floats(48, is_weight=True) for _ in range(3))
        variance = m.values.uniform(0.5, 2, 48).astype(np.float32)
        normalized = m.op("BatchNormalization", y, scale, shift, mean, m.constant(variance, np.float32))
        m.expect(normalized, F.batch_norm(Y, MEAN, torch.tensor(variance).double(), SCALE, SHIFT))
        if is_shared:
            m.expect(y, Y)
    m.check(desk)
    assert desk.operations(m.model()).count("BatchNormalization") == 1


def test_scatters_combine_the_updates_of_one_element(desk):
    m = Layers(6)
    for reduction, name in [("add", "sum"), ("mul", "prod"), ("max", "amax"), ("min", "amin")]:
        (x, X), (updates, UPDATES) = m.floats(7, 300), m.floats(20, 200)
        indices = m.values.integers(-7, 7, (20, 200))
        scattered = m.op("ScatterElements", x, m.given(indices), updates, reduction=reduction)
        m.expect(scattered, X.scatter_reduce(0, torch.tensor(indices % 7), UPDATES, name))
    (x, X), (updates, UPDATES) = m.floats(50, 4, 9), m.floats(30, 4, 9)
    rows = m.values.permutation(50)[:30]
    m.expect(m.op("ScatterND", x, m.given(rows[:, None]), updates), X.index_put((torch.tensor(rows),), UPDATES))
    m.check(desk)


def test_einsum(desk):
    m = Layers(7)
    extents = {"b": 2, "h": 3, "i": 5, "j": 7, "k": 4}
    for equation in ["bhik,bhjk->bhij", "bik,kj,jh->hb", "ii->i", "bij,bij->", "i,j->ji", "bhij->jb", "bii,ij->bj"]:
        terms = equation.split("->")[0].split(",")
        names, operands = zip(*(m.floats(*(extents[letter] for letter in term)) for term in terms), strict=True)
        m.expect(m.op("Einsum", *names, equation=equation), torch.einsum(equation, *operands))
    m.check(desk)


def test_products_of_integers_are_exact(desk):
    m = Layers(8)
    for left, right in [(np.uint8, np.int8), (np.uint8, np.uint8), (np.int8, np.int8)]:

        def drawn(dtype, *shape):
            return m.values.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)

        a, b, a_zero, b_zero = drawn(left, 2, 33, 700), drawn(right, 700, 50), drawn(left), drawn(right, 50)
        product = m.op(
            "MatMulInteger", m.given(a), m.given(b, is_weight=True), m.given(np.array(a_zero)), m.given(b_zero)
        )
        m.expect(product, (a.astype(np.int32) - a_zero) @ (b.astype(np.int32) - b_zero))
    a, b = m.values.integers(-(2**28), 2**28, (2, 9, 9))
    m.expect(m.op("MatMul", m.given(a), m.given(b)), a @ b)
    m.check(desk)


def test_what_the_data_selects(desk):
    m = Layers(9)
    corners = m.values.uniform(0, 100, (2, 3000, 2)).astype(np.float32)
    boxes = np.concatenate([corners, corners + m.values.uniform(5, 40, corners.shape).astype(np.float32)], -1)
    scores = m.values.permutation(2 * 3 * 3000).reshape(2, 3, 3000).astype(np.float32)
    limits = m.constant([60]), m.constant([0.4], np.float32), m.constant([9000.5], np.float32)
    kept = []
    for image, label in np.ndindex(2, 3):
        best = torchvision.ops.nms(torch.tensor(boxes[image]), torch.tensor(scores[image, label]), 0.4).tolist()
        kept += [[image, label, box] for box in best[:60] if scores[image, label, box] > 9000.5]
    m.expect(m.op("NonMaxSuppression", m.given(boxes), m.given(scores), *limits), np.array(kept))
    for share in [0, 0.01, 1]:
        marks = m.values.random((3, 70, 90)) < share
        m.expect(m.op("NonZero", m.given(marks)), np.array(np.nonzero(marks)))
    numbers = m.values.integers(-300, 300, 5000)
    expected = np.unique(numbers, return_index=True, return_inverse=True, return_counts=True)
    for name, values in zip(m.op("Unique", m.given(numbers), results=4), expected, strict=True):
        m.expect(name, values)
    m.check(desk)


def test_random_numbers_follow_their_distributions_and_their_seeds(desk):
    m, count = Layers(10), 100_000
    x = m.given(np.full(count, 0.3, np.float32))
    uniform, same, other = (m.op("RandomUniformLike", x, low=2.0, high=4.0, seed=seed) for seed in [1.0, 1.0, 2.0])
    normal, unrelated = (m.op("RandomNormal", shape=[count], mean=1.0, scale=2.0) for _ in range(2))
    coin = m.op("Bernoulli", x)
    m.expected = dict.fromkeys([uniform, same, other, normal, unrelated, coin])
    drawn = desk.run(m.model(), m.inputs)
    assert np.array_equal(drawn[uniform], drawn[same])
    assert (
        np.abs(np.corrcoef([drawn[name] for name in [uniform, other, normal, unrelated, coin]]) - np.eye(5)).max()
        < 0.02
    )
    shares = np.linspace(0.05, 0.95, 19)
    np.testing.assert_allclose(np.quantile(drawn[uniform], shares), 2 + 2 * shares, atol=0.02)
    quantiles = torch.distributions.Normal(1.0, 2.0).icdf(torch.tensor(shares))
    np.testing.assert_allclose(np.quantile(drawn[normal], shares), quantiles, atol=0.06)
    assert drawn[coin].mean() == pytest.approx(0.3, abs=0.01)


def test_an_overflow_in_a_chain_of_convolutions_is_seen_by_one_check_at_its_end(desk):
    m = Layers(11)
    x, X = m.floats(1, 32, 8, 8)
    for taps in [3, 1, 3, 1, 1, 3]:
        w, W = m.floats(32, 32, taps, taps, scale=1.4 / taps / 32**0.5, is_weight=True)
        x, X = m.op("Relu", m.op("Conv", x, w, pads=[taps // 2] * 4)), F.conv2d(X, W, padding="same").relu()
    m.expect(x, X)
    m.tolerance = 5e-3
    m.check(desk, "--precision=f16")
    # The other one is for an input that is too small.
    assert desk.operations(m.model(), "--precision=f16").count("CheckOverflow") == 2
    for size in [1e5, -1e5]:
        m.inputs["x0"][0, 5, 3, 3] = size
        with pytest.raises(Refused, match="overflow"):
            m.check(desk, "--precision=f16")


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "words"),
    [
        ("Conv", [(1, 2, 5, 5), (3, 2, 3, 3)], {"strides": [0, 1]}, "strides holds 0"),
        ("Conv", [(1, 2, 5, 5), (3, 2, 7, 7)], {}, "give a larger input"),
        ("Conv", [(1, 2, 5, 5), (3, 4, 3, 3)], {}, "the weights must be"),
        ("MaxPool", [(1, 2, 5)], {"kernel_shape": [2], "pads": [2**40, 0]}, "pads holds"),
        ("ScatterElements", [(3,), np.array([3]), (1,)], {}, "index 3"),
        ("ScatterND", [(3, 2), np.array([[-4]]), (1, 2)], {}, "index -4"),
        ("Tile", [(3,), np.array([2**62])], {}, "would pass"),
    ],
)
def test_what_is_out_of_range_fails_with_its_cause(desk, op, operands, attributes, words):
    m = Layers(12)
    names = [m.floats(*operand)[0] if isinstance(operand, tuple) else m.given(operand) for operand in operands]
    m.expect(m.op(op, *names, **attributes), None)
    with pytest.raises(Refused, match=words):
        m.check(desk)
