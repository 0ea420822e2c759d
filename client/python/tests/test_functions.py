"""The decorator, graph files, and inspection."""

import collections
import contextlib
import operator
import types
import xml.etree.ElementTree

import numpy as np
import pytest
import telegpu
from numpy.testing import assert_allclose, assert_array_equal


@pytest.fixture(params=[False, True], ids=["recorded", "frozen"])
def frozen(request):
    return request.param


@pytest.fixture
def graphs_made(gpu):
    """Counts the graphs that the block makes, other than those of the operations before it."""

    @contextlib.contextmanager
    def count():
        gpu.synchronize()
        before, _ = gpu._session.lease.counts()
        yield
        after, _ = gpu._session.lease.counts()
        count.total += after - before

    count.total = 0
    return count


def test_it_sees_what_it_reads_change_and_keeps_its_graph(gpu, random, graphs_made):
    settings = types.SimpleNamespace()
    small, large = random(3), random(6000, 3)

    def function(x, scale):
        return (x * settings.rate + small) * scale + large[settings.rows].sum(0) + (x @ large.T).sum() + settings.count

    remote, x = gpu.graph(function), random(3)
    for turn in range(1, 5):
        settings.rate, settings.rows, settings.count = 0.5**turn, [turn, 0], turn
        small += 1
        large[turn] += 1
        with graphs_made():
            result = remote(gpu.tensor(x), turn / 3)
        assert_allclose(result.numpy(), function(x, turn / 3), rtol=1e-4)
    assert graphs_made.total == 1


def test_it_takes_the_branch_and_the_tensors_of_each_call(gpu):
    settings = {}
    remote = gpu.graph(lambda x: x + settings["w"] if settings["adds"] else x * settings["w"])
    for adds, w, expected in [(True, 3, 5), (False, 3, 6), (True, 4, 6), (False, 5, 10)]:
        settings.update(adds=adds, w=gpu.full(1, w))
        assert remote(gpu.full(1, 2)).item() == expected


def test_an_array_counts_as_it_is_when_it_is_used(gpu):
    @gpu.graph
    def function(x):
        for size in (2, 20_000):
            buffer = np.zeros(size)
            for value in (1, 2):
                buffer[:] = value
                x = x + (x.sum() * 0 + buffer).mean()
        return x

    assert function(np.zeros(1)) == 6


@pytest.mark.parametrize("on_device", [True, False])
def test_what_it_keeps_has_its_values(gpu, random, graphs_made, on_device):
    class Descent:
        def __init__(self, w):
            self.w, self.momentum, self.history = w, None, []

        def step(self, x):
            self.momentum = x * 1 if self.momentum is None else 0.9 * self.momentum + x
            self.w = self.w - self.momentum
            self.history.append(self.w.sum())
            return self.w * 2

        remote_step = gpu.graph(step)

    w = random(3)
    local, remote = Descent(w), Descent(gpu.tensor(w))
    for _ in range(4):
        x = random(3)
        with graphs_made():
            result = remote.remote_step(gpu.tensor(x) if on_device else x)
        assert isinstance(result, telegpu.Tensor) == on_device
        assert_allclose(np.asarray(result), local.step(x), atol=1e-5)
    assert_allclose(remote.w.numpy(), local.w, atol=1e-5)
    assert_allclose([each.item() for each in remote.history], local.history, atol=1e-5)
    assert graphs_made.total == 2


def test_it_gets_and_gives_the_callers_own_objects(gpu):
    @telegpu.graph
    def step(parameters, x):
        parameters["w"] = parameters["w"] - x
        x += 1
        return types.SimpleNamespace(same=x, part=x[1:])

    parameters, x = {"w": gpu.zeros(2)}, gpu.full(2, 1)
    step(parameters, x)
    result = step(parameters, x)
    assert parameters["w"].tolist() == [-3, -3] and result.same is x and result.part.tolist() == [3]
    result.part.assign(0)
    assert x.tolist() == [3, 0]
    with pytest.raises(telegpu.GraphError, match="changes a list or dict"):
        step({"w": np.zeros(2)}, x)


def test_what_it_did_before_an_exception_takes_effect(gpu):
    state = types.SimpleNamespace(w=gpu.full(1, 5), count=gpu.zeros(1))

    @gpu.graph
    def step():
        state.w = state.w - 1
        state.count += 1
        raise KeyError

    with pytest.raises(KeyError):
        step()
    assert (state.w.item(), state.count.item()) == (4, 1)


def test_inspecting_updates_nothing_in_place(gpu, frozen):
    w = gpu.full((1, 2), 5)
    column, kept = w.T, []

    @gpu.graph(frozen=frozen)
    def step():
        w.assign(w - 1)
        if not frozen:
            kept.append(w * 2)

    assert "Assign" in [node.op for node in step.profile().written]
    assert w.tolist() == column.T.tolist() == [[5, 5]]
    assert [each.tolist() for each in kept] == ([] if frozen else [[[8, 8]]])


@pytest.mark.parametrize("size", [2, 20_000])
def test_an_array_cannot_be_updated_in_place(gpu, frozen, size):
    @gpu.graph(frozen=frozen)
    def step(w, x):
        w -= x

    w = np.ones(size, np.float32)
    for call in [
        lambda: step(w, w),
        lambda: step(w, gpu.zeros(size)),
        lambda: gpu.graph(lambda x: step(w, x), frozen=frozen)(gpu.zeros(size)),
        lambda: telegpu.op("Assign", w, gpu.zeros(size)),
    ]:
        with pytest.raises(telegpu.RequestError, match="state.*upload it"):
            call()
    # A NumPy scalar cannot change, so this makes a new value, as it does in NumPy.
    assert gpu.graph(lambda rate: operator.imul(rate, 2), frozen=frozen)(np.float32(3)) == 6


def test_a_frozen_function_cannot_keep_a_tensor(gpu):
    kept = []
    with pytest.raises(telegpu.GraphError, match="frozen function cannot keep"):
        telegpu.graph(lambda x: kept.append(x + 1) or x * 2, frozen=True)(gpu.zeros(1))
    with pytest.raises(telegpu.GraphError, match="inside a graph function"):
        kept[0] + 1


def test_a_frozen_function_runs_once_for_each_signature(gpu, random):
    traces = []

    @telegpu.graph(frozen=True)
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


def test_equal_numbers_of_other_types_get_other_graphs(gpu, frozen):
    scaled, i = telegpu.graph(lambda x, by: x * by, frozen=frozen), gpu.tensor(np.int32([2]))
    assert [scaled(i, by).dtype for by in (1, 1.0, np.int64(1))] == [np.int32, np.float64, np.int64]
    assert [np.signbit(scaled(i, zero).item()) for zero in (0.0, -0.0)] == [False, True]


def test_nested_arguments_and_results(gpu, random, frozen):
    Pair = collections.namedtuple("Pair", "left right")

    @gpu.graph(frozen=frozen)
    def mix(layers, *, extra):
        total = layers[0]["w"] + layers[1].left
        return {"twice": (total, total), "rest": Pair(extra, [None, 3, total.shape])}

    a, b, c = random(3), random(3), random(2)
    result = mix([{"w": a}, Pair(b, "text")], extra=c)
    assert type(result["rest"].left) is np.ndarray and result["rest"].right == [None, 3, (3,)]
    assert_array_equal(result["twice"], [a + b, a + b])
    assert_array_equal(result["rest"].left, c)


def test_a_frozen_function_sees_tensors_change_and_not_arrays(gpu, random):
    w, big, small = random(20, 20), random(20, 20), random(20)
    resident, constant = gpu.tensor(w), big.copy()
    function = gpu.graph(lambda x: x @ resident.T + constant + small, frozen=True)
    x = random(20, 20)
    assert_allclose(function(x), x @ w.T + big + small, atol=1e-4)
    resident *= 2
    constant[:] = 0
    assert_allclose(function(x), 2 * x @ w.T + big + small, atol=1e-4)
    function.clear_cache()
    assert_allclose(function(x), 2 * x @ w.T + small, atol=1e-4)


def test_state_changes_in_the_order_written(gpu, random, frozen):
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
    remote = telegpu.graph(lambda a, b: step(a, b, tensors[2], gpu.tensor), frozen=frozen)
    for _ in range(3):
        for actual, expected in zip(
            [*remote(*tensors[:2]), *tensors], [*step(*arrays, np.array), *arrays], strict=True
        ):
            assert_allclose(actual.numpy(), expected, rtol=1e-4, atol=1e-5)


def test_a_swap_that_returns_nothing(gpu, frozen):
    @telegpu.graph(frozen=frozen)
    def swap(a, b):
        kept = a.copy()
        a.assign(b)
        b.assign(kept)

    a, b = gpu.full(20, 1), gpu.full(20, 2)
    assert swap(a, b) is None
    assert (a.sum().item(), b.sum().item()) == (40, 20)


def test_state_under_two_names_is_one_tensor_or_is_refused(gpu):
    def function(x, y):
        return x.assign(x + 1) + y

    a = gpu.full(20, 1)
    assert telegpu.graph(function)(a, a).tolist() == [4] * 20
    with pytest.raises(telegpu.Error, match="(?i)state|twice"):
        telegpu.graph(function, frozen=True)(a, a).numpy()


def test_methods_and_functions_within_functions(gpu, random, frozen):
    @telegpu.graph
    def affine(x, w, b):
        return gpu.gemm(x, w, b * 2, trans_b=True)

    class Network:
        def __init__(self):
            self.w, self.b = random(3, 3), random(3)

        @gpu.graph(frozen=frozen)
        def __call__(self, x):
            return affine(affine(x, self.w, self.b), self.w, self.b)

    x = random(2, 3)
    for network in (Network(), Network()):
        once = x @ network.w.T + 2 * network.b
        assert_allclose(network(x), once @ network.w.T + 2 * network.b, atol=1e-5)


def test_mistakes(gpu):
    x = gpu.zeros(3)
    for function, words in [
        (lambda x: x if x.sum() > 0 else -x, "where"),
        (lambda _: x.numpy(), "cannot read values"),
        (lambda x: None, "returns no tensor"),
        (lambda x: {x.shape}, "returns a set"),
    ]:
        with pytest.raises(telegpu.GraphError, match=words):
            telegpu.graph(function, frozen=True)(x)
    with pytest.raises(telegpu.GraphError, match="where"):
        telegpu.graph(lambda x: x if x.sum() > 0 else -x)(x)
    with pytest.raises(telegpu.GraphError, match="returns a set"):
        gpu.graph(lambda x: {x.shape})(np.ones(2))
    with pytest.raises(telegpu.GraphError, match="hashable"):
        telegpu.graph(lambda x, options: x, frozen=True)(x, set())
    with pytest.raises(telegpu.RequestError, match="@gpu.graph"):
        telegpu.graph(lambda x: x)(np.ones(2))
    with pytest.raises(telegpu.RequestError, match="state"):
        gpu.graph(lambda x: x.assign(0))(np.ones(2))
    with pytest.raises(telegpu.ShapeError) as raised:
        telegpu.graph(lambda x: x + np.ones(2))(x)
    assert any(entry.name == "<lambda>" for entry in raised.traceback)
    assert (x + 1).sum().item() == 3


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint32])
@pytest.mark.parametrize("function", [lambda m: m * 2, lambda m: m @ m, lambda m: ~m], ids=["times", "product", "not"])
def test_an_array_of_narrow_integers_computes_as_undecorated(gpu, dtype, function):
    t, m = np.ones(1), np.array([np.iinfo(dtype).max - 5], dtype)
    assert_array_equal(gpu.graph(lambda t, m: t + function(m))(gpu.tensor(t), m).numpy(), t + function(m))
    assert_array_equal(gpu.graph(function)(m), function(m), strict=True)


def test_numpys_scalars_act_as_undecorated(gpu, graphs_made):
    def function(a, n, rate):
        return a[:n] * rate if rate > 0.5 else a[:n] * -rate

    remote, a = gpu.graph(function), np.arange(4, dtype=np.float32)
    for n in np.arange(1, 3):
        for rate in np.float64([0.2, 0.7]):
            with graphs_made():
                result = remote(gpu.tensor(a), n, rate)
            assert_array_equal(result.numpy(), function(a, n, rate), strict=True)
    assert graphs_made.total == 2


@pytest.mark.parametrize("kind", [collections.OrderedDict, lambda **items: collections.defaultdict(list, items)])
def test_a_dict_keeps_its_type(gpu, frozen, kind):
    def function(a):
        return kind(y=a + 1, x=a * 2)

    assert repr(gpu.graph(function, frozen=frozen)(np.ones(1))) == repr(function(np.ones(1)))


def test_a_computed_number_is_a_scalar_and_no_state(gpu, frozen):
    total = gpu.graph(lambda x: x.sum(), frozen=frozen)(gpu.tensor(np.ones(3)))
    before = total
    total += 1
    assert before.item() == np.ones(3).sum()
    step = gpu.graph(lambda state: operator.iadd(state, 1), frozen=frozen)
    state = gpu.tensor(total)
    step(state)
    assert state.item() == np.ones(3).sum() + 2
    with pytest.raises(telegpu.RequestError, match=r"scalar.*gpu.tensor\("):
        step(total)


@pytest.mark.parametrize("use", [lambda a, v: a + v, lambda a, v: a[v], lambda a, v: v], ids=["sum", "index", "result"])
def test_a_view_that_it_refers_to_follows_its_base(gpu, frozen, use):
    a, w = np.arange(3), gpu.tensor([1, 0])
    v = w[:1]
    function = gpu.graph(lambda a: use(a, v), frozen=frozen)
    assert_array_equal(function(gpu.tensor(a)).numpy(), use(a, np.array([1])))
    w += 1
    assert_array_equal(function(gpu.tensor(a)).numpy(), use(a, np.array([2])))


def test_a_view_of_what_it_has_written_has_the_new_values_or_is_refused(gpu):
    def function(a, b):
        a += 1
        return b * 1

    w = gpu.tensor([1.0, 2.0])
    v = w[:1]
    assert gpu.graph(function)(w, v).tolist() == [2]
    for call in [
        lambda: gpu.graph(function, frozen=True)(w, v),
        lambda: gpu.graph(lambda a: function(a, v), frozen=True)(w),
    ]:
        with pytest.raises(telegpu.GraphError, match="shares its memory"):
            call()
    assert w.tolist() == [2, 3]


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


def test_a_frozen_function_refuses_its_state_twice_and_keeps_it(gpu):
    @gpu.graph(frozen=True)
    def add(a, b):
        a += b

    x = gpu.tensor(np.float32([1, 2]))
    with pytest.raises(telegpu.GraphError, match="also another input"):
        add(x, x)
    assert x.tolist() == [1, 2]


def test_a_part_is_written_at_a_position_that_is_an_argument(gpu, graphs_made):
    @gpu.graph
    def put(cache, row, start, end):
        telegpu.op("Assign", cache, row, start, end)

    cache = gpu.zeros((5, 2))
    for at in (2, 0, 3, 4):
        with graphs_made():
            put(cache, np.float32([at, 7]), np.array([at]), np.array([at + 1]))
    assert cache.tolist() == [[0, 7], [0, 0], [2, 7], [3, 7], [4, 7]]
    # The second graph takes the position as an input.
    assert graphs_made.total == 2
