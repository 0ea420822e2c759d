"""The decorator, graph files, and inspection."""

import collections
import xml.etree.ElementTree

import numpy as np
import pytest
import telegpu
from numpy.testing import assert_allclose, assert_array_equal


def test_it_is_traced_once_for_each_signature(gpu, random):
    traces = []

    @telegpu.graph
    def layer(x, w, scale=1):
        """A layer."""
        traces.append(x.shape)
        return telegpu.relu(x @ w) * scale

    w = random(3, 4)
    for rows, scale in [(2, 1), (2, 1), (5, 1), (2, 1), (2, 3), (2, float("nan")), (2, float("nan"))]:
        x = random(rows, 3)
        assert_allclose(layer(gpu.tensor(x), w, scale=scale).numpy(), np.maximum(x @ w, 0) * scale, atol=1e-5)
    assert traces == [(2, 3), (5, 3), (2, 3), (2, 3)]
    assert (layer.__name__, layer.__doc__) == ("layer", "A layer.")


def test_equal_numbers_of_other_types_get_other_graphs(gpu):
    scaled, i = telegpu.graph(lambda x, by: x * by), gpu.tensor(np.int32([2]))
    assert [scaled(i, by).dtype for by in (1, 1.0, np.int64(1))] == [np.int32, np.float64, np.int64]
    assert [np.signbit(scaled(i, zero).item()) for zero in (0.0, -0.0)] == [False, True]


def test_nested_arguments_and_results(gpu, random):
    Pair = collections.namedtuple("Pair", "left right")

    @gpu.graph
    def mix(layers, *, extra):
        total = layers[0]["w"] + layers[1].left
        return {"twice": (total, total), "rest": Pair(extra, [None, 3, total.shape])}

    a, b, c = random(3), random(3), random(2)
    result = mix([{"w": a}, Pair(b, "text")], extra=c)
    assert type(result["rest"].left) is np.ndarray and result["rest"].right == [None, 3, (3,)]
    assert_array_equal(result["twice"], [a + b, a + b])
    assert_array_equal(result["rest"].left, c)


def test_captured_tensors_stay_live_and_arrays_do_not(gpu, random):
    w, big, small = random(20, 20), random(20, 20), random(20)
    resident, constant = gpu.tensor(w), big.copy()
    function = gpu.graph(lambda x: x @ resident.T + constant + small)
    x = random(20, 20)
    assert_allclose(function(x), x @ w.T + big + small, atol=1e-4)
    resident *= 2
    constant[:] = 0
    assert_allclose(function(x), 2 * x @ w.T + big + small, atol=1e-4)
    function.clear_cache()
    assert_allclose(function(x), 2 * x @ w.T + small, atol=1e-4)


def test_state_changes_in_the_order_written(gpu, random):
    def step(a, b, count, make):
        before, flat = a.copy(), a.reshape(-1).copy()
        a += b
        middle = a * 1
        b -= before
        a *= b
        count += 1
        scratch = make(np.ones(3, np.float32))
        scratch += a[0]
        return before, flat, middle, scratch, a.copy()

    arrays = [random(2, 3), random(2, 3), np.zeros(1, np.int64)]
    tensors = [gpu.tensor(array) for array in arrays]
    remote = telegpu.graph(lambda a, b: step(a, b, tensors[2], gpu.tensor))
    for _ in range(3):
        for actual, expected in zip(
            [*remote(*tensors[:2]), *tensors], [*step(*arrays, np.array), *arrays], strict=True
        ):
            assert_allclose(actual.numpy(), expected, rtol=1e-4, atol=1e-5)


def test_a_swap_that_returns_nothing(gpu):
    @telegpu.graph
    def swap(a, b):
        kept = a.copy()
        a.assign(b)
        b.assign(kept)

    a, b = gpu.full(20, 1), gpu.full(20, 2)
    assert swap(a, b) is None
    assert (a.sum().item(), b.sum().item()) == (40, 20)


def test_state_under_two_names_is_refused(gpu):
    a = gpu.full(20, 1)
    with pytest.raises(telegpu.Error, match="(?i)state|twice"):
        telegpu.graph(lambda x, y: x.assign(x + 1) + y)(a, a).numpy()


def test_methods_and_functions_within_functions(gpu, random):
    @telegpu.graph
    def affine(x, w, b):
        return gpu.gemm(x, w, b * 2, trans_b=True)

    class Network:
        def __init__(self):
            self.w, self.b = random(3, 3), random(3)

        @gpu.graph
        def __call__(self, x):
            return affine(affine(x, self.w, self.b), self.w, self.b)

    x = random(2, 3)
    for network in (Network(), Network()):
        once = x @ network.w.T + 2 * network.b
        assert_allclose(network(x), once @ network.w.T + 2 * network.b, atol=1e-5)


def test_mistakes(gpu):
    x, kept = gpu.zeros(3), []
    for function, words in [
        (lambda x: x if x.sum() > 0 else -x, "where"),
        (lambda _: x.numpy(), "cannot read values"),
        (lambda x: kept.append(x + 1), "returns no tensor"),
        (lambda x: x + kept[0], "inside a graph function"),
        (lambda x: {x.shape}, "returns a set"),
    ]:
        with pytest.raises(telegpu.GraphError, match=words):
            telegpu.graph(function)(x)
    with pytest.raises(telegpu.GraphError, match="inside a graph function"):
        kept[0] + 1
    with pytest.raises(telegpu.GraphError, match="hashable"):
        telegpu.graph(lambda x, options: x)(x, set())
    with pytest.raises(telegpu.RequestError, match="@gpu.graph"):
        telegpu.graph(lambda x: x)(np.ones(2))
    with pytest.raises(telegpu.RequestError, match="state"):
        gpu.graph(lambda x: x.assign(0))(np.ones(2))
    with pytest.raises(telegpu.ShapeError) as raised:
        telegpu.graph(lambda x: x + np.ones(2))(x)
    assert any(entry.name == "<lambda>" for entry in raised.traceback)
    assert (x + 1).sum().item() == 3


def test_a_graph_file(gpu, random, layer_file):
    graph, x, w = gpu.load(layer_file), random(5, 3, dtype=np.float64), random(4, 3)
    assert graph.inputs == {"x": (np.float32, ("batch", 3)), "weight": (np.float32, (4, 3))}
    outputs = graph(x, weight=w)
    assert list(outputs) == graph.outputs == ["y", "product"] and outputs.device_time > 0
    assert_allclose(outputs["product"], x @ w.T, atol=1e-5)
    assert_allclose(graph(x, gpu.tensor(w))["y"].numpy(), np.maximum(x @ w.T, 0), atol=1e-5)
    for sign, launch in [(2, graph.run), (-1, graph.queue)]:
        y = gpu.zeros((5, 4))
        assert list(launch({"x": sign * x, "weight": w}, out={"y": y}, repeat=3)) == ["product"]
        assert_allclose(y.numpy(), np.maximum(sign * x @ w.T, 0), atol=1e-5)
    for call, words in [
        (lambda: graph(x), "weight"),
        (lambda: graph(x, w, x=x), "both"),
        (lambda: graph(x, w, w), "these are all"),
        (lambda: graph(x * 1e99, w), "input 'x': f32 cannot hold"),
        (lambda: graph.run({"x": x, "weight": w}, repeat=-1), "repeat"),
        (lambda: graph.run({"x": x, "weight": w}, out={"y": x}), "gpu.zeros"),
        (lambda: gpu.load(layer_file.with_name("none.onnx")), "none.onnx"),
        (lambda: gpu.load(b"junk"), "not a whole ONNX model"),
    ]:
        with pytest.raises(telegpu.RequestError, match=words):
            call()


def test_inspection(gpu, random, layer_file):
    inspection = gpu.load(layer_file).inspect(dims={"batch": 9})
    assert [(node.op, node.shape) for node in inspection.written[2:]] == [("Gemm", [9, 4]), ("Relu", [9, 4])]
    assert inspection.device == gpu.device and "As it runs on" in repr(inspection) and "digraph" in inspection.dot()

    function = gpu.graph(lambda **named: telegpu.exp(named["<b>&"] * 2) + 1)
    profile = function.profile(**{"<b>&": random(300)})
    (fused,) = [node for node in profile.running if "exp" in node.origins]
    assert {"mul", "add"} <= set(fused.origins) and fused.time_us > 0
    picture = xml.etree.ElementTree.fromstring(profile._repr_svg_())
    assert picture.tag.endswith("svg") and "<b>&" in "".join(picture.itertext())


def test_a_graph_too_large_to_draw_shows_as_a_table(gpu):
    @telegpu.graph
    def long(x):
        for _ in range(700):
            x = -x
        return x

    inspection = long.inspect(gpu.zeros(2))
    assert inspection._repr_svg_() is None and len(inspection.written) == 701
    with pytest.raises(telegpu.LimitError, match=r"dot\(\)"):
        inspection.svg()
