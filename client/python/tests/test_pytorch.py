"""PyTorch's tensors and modules, against PyTorch itself."""

import copy
import dataclasses
import random
import types

import numpy as np
import pytest
import telegpu

torch = pytest.importorskip("torch")
nn, assert_close = torch.nn, pytest.importorskip("torch.testing").assert_close
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


FORMS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.T,
    "strided": lambda x: x[1::2, ::3],
    "expanded": lambda x: x[:1].expand(4, -1),
    "scalar": lambda x: x[2, 2],
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int64", "bool"])
def test_every_form_of_tensor(gpu, form, dtype):
    x = FORMS[form]((torch.randn(6, 6) * 4).to(getattr(torch, dtype)))
    back = gpu.tensor(x).torch()
    assert back.dtype == x.dtype and torch.equal(back.double(), x.double())


def test_tensors_that_numpy_refuses(gpu):
    x = torch.randn(3, 3)
    for given in (nn.Parameter(x), x.to_sparse(), torch.complex(x, -x).conj().imag):
        assert_close(gpu.tensor(given).torch(), x)
    assert gpu.tensor(x, torch.bfloat16).dtype.name == "bfloat16"


def test_results_are_of_the_operands_kind(gpu):
    a, b = torch.randn(4, 8, dtype=torch.bfloat16), torch.randn(3, 8, dtype=torch.bfloat16)
    expected = (a.double() @ b.double().T).bfloat16()
    assert_close(gpu.gemm(a, b.T), expected)
    assert_close(gpu.graph(lambda a, b: a @ b.T)(a, b), expected)
    assert_close((a @ gpu.tensor(b).T).torch(), expected)
    assert_close((gpu.tensor(a) @ b.T).torch(), expected)


@pytest.fixture
def exports(monkeypatch):
    pytest.importorskip("onnxscript")
    made, export = [], torch.onnx.export
    monkeypatch.setattr(torch.onnx, "export", lambda *args, **named: made.append(1) or export(*args, **named))
    return made


def test_a_module_follows_its_weights(gpu, exports):
    model, x = nn.Sequential(nn.Linear(5, 16), nn.GELU(), nn.Linear(16, 2)), torch.randn(3, 5)
    remote = gpu.module(model)
    assert_close(remote(x), model(x))
    assert_close(remote(2 * x), model(2 * x))
    assert_close(torch.from_numpy(remote(x.numpy())), model(x))
    assert_close(remote(gpu.tensor(x)).torch(), model(x))
    assert len(exports) == 1
    model.load_state_dict({name: -weight for name, weight in model.state_dict().items()})
    assert_close(remote(x), model(x))
    assert len(exports) == 2


FACTOR = 1.0


class Scaled(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.scale = 2.0
        self.config = types.SimpleNamespace(powers=[1])
        self.plain = torch.ones(3)
        self.register_buffer("unset", torch.tensor(float("nan")))

    def forward(self, x):
        return self.linear(x) ** self.config.powers[0] * self.scale * self.plain * FACTOR + self.shift


def fused_step(model):
    model(torch.ones(3)).sum().backward()
    torch.optim.AdamW(model.parameters(), lr=0.5, fused=True).step()


CHANGES = {
    "fused step": fused_step,
    "assigned weights": lambda model: model.load_state_dict(Scaled().state_dict(), assign=True),
    "write through data": lambda model: model.linear.weight.data.mul_(5),
    "write through numpy": lambda model: model.linear.bias.detach().numpy().fill(3),
    "attribute": lambda model: setattr(model, "scale", 3.0),
    "nested attribute": lambda model: model.config.powers.insert(0, 2),
    "plain tensor": lambda model: model.plain.data.neg_(),
    "layer": lambda model: setattr(model, "linear", nn.Tanh()),
    "hook": lambda model: model.linear.register_forward_hook(lambda layer, inputs, output: -output),
    "class attribute": lambda model: setattr(Scaled, "shift", 1.0),
    "global": lambda model: globals().update(FACTOR=2.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_module_gives_its_own_result_after_any_change(gpu, exports, monkeypatch, change):
    monkeypatch.setattr(Scaled, "shift", 0.0)
    monkeypatch.setitem(globals(), "FACTOR", 1.0)
    model, x = Scaled(), torch.randn(2, 3)
    remote = gpu.module(model)
    before = remote(x)
    assert_close(before, model(x))
    CHANGES[change](model)
    assert not torch.allclose(before, model(x))
    for _ in range(2):
        assert_close(remote(x), model(x))
    assert len(exports) == 2


def test_a_frozen_module_changes_only_on_refresh(gpu, exports):
    model, x = Scaled(), torch.randn(2, 3)
    remote = gpu.module(model, frozen=True)
    before = remote(x)
    model.scale *= 2
    assert_close(remote(x), before)
    remote.refresh()
    assert_close(remote(x), model(x))


def test_a_module_follows_an_argument_that_is_no_array(gpu, exports):
    class Configured(nn.Module):
        def forward(self, x, config):
            return x * config.scale

    remote, x, config = gpu.module(Configured()), torch.ones(2), type("Config", (), {})()
    for config.scale in (2, 3, 2):
        assert_close(remote(x, config), x * config.scale)
    assert len(exports) == 2


@pytest.mark.parametrize(
    ("function", "sizes", "count"),
    [
        (lambda x, y: x * 2 if x.shape[0] > 4 else x - 1, [(3, 2), (8, 2), (4, 3), (5, 3)], 2),
        (lambda x, y: x * 2 if x.shape[0] % 2 else x - 1, [(3, 2), (4, 2), (7, 2), (6, 2)], 2),
        (lambda x, y: x * 2 if x.shape[0] == 5 else x - 1, [(3, 2), (5, 2), (7, 2)], 2),
        (lambda x, y: x * 2 if x.shape[0] == y.shape[0] else x - 1, [(3, 3), (3, 4), (5, 5), (5, 2)], 2),
        (lambda x, y: x * 2 if x.shape[0] % 3 == 0 else x - 1, [(6, 2), (4, 2), (9, 2), (5, 2)], 2),
        (lambda x, y: x * 2 if x.shape[0] > y.shape[0] + 1 else x - 1, [(6, 2), (4, 3), (9, 2), (2, 5)], 2),
        (lambda x, y: x / len(x), [(3, 2), (4, 2), (3, 5)], 2),
        (lambda x, y: (x * 2, y.shape[0]), [(3, 2), (3, 4), (5, 2)], 2),
    ],
    ids=["threshold", "parity", "one extent", "two arguments", "multiple", "difference", "len", "extent as a result"],
)
def test_a_module_may_branch_on_a_dynamic_axis(gpu, exports, function, sizes, count):
    class Branching(nn.Module):
        def forward(self, x, y):
            return function(x, y)

    remote = gpu.module(Branching(), dynamic_axes=[0])
    for rows in sizes:
        x, y = (torch.randn(each, 2) for each in rows)
        assert_close(remote(x, y), function(x, y))
    assert len(exports) == count


def test_a_module_that_changes_its_own_state_is_refused(gpu, exports):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(1))

        def forward(self, x):
            return x + self.count.add_(1)

    with pytest.raises(telegpu.GraphError, match="changes its own 'count'"):
        gpu.module(Counter())(torch.ones(2))


class Calling(nn.Module):
    """Runs a function of itself and its arguments, and has state of several kinds for that to use."""

    calls = 0

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("buffer", torch.ones(2))
        self.plain = torch.ones(2)
        self.n = 0
        self.history = []
        self.array = np.zeros(1)
        self.generator = np.random.default_rng(0)

    def forward(self, *args):
        return self.function(self, *args)


STATE = torch.ones(2)
COUNT = 0


def count_globally(module, x):
    global COUNT
    COUNT += 1


EFFECTS = {
    "buffer": lambda module, x: setattr(module, "buffer", module.buffer + x),
    "data": lambda module, x: setattr(module.buffer, "data", module.buffer + x),
    "tensor": lambda module, x: setattr(module, "plain", module.plain + x),
    "tensor in place": lambda module, x: module.plain.add_(x),
    "global tensor in place": lambda module, x: STATE.add_(1),
    "new attribute": lambda module, x: setattr(module, "last", x * 2),
    "number": lambda module, x: setattr(module, "n", module.n + 1),
    "class": lambda module, x: setattr(Calling, "calls", Calling.calls + 1),
    "global": count_globally,
    "list": lambda module, x: module.history.append(x),
    "array": lambda module, x: module.array.fill(1),
}


@pytest.mark.parametrize("effect", EFFECTS)
def test_a_side_effect_is_refused_and_undone(gpu, exports, effect):
    act = EFFECTS[effect]
    model = Calling(lambda module, x: (act(module, x), x * 2)[1])
    with pytest.raises(telegpu.GraphError, match="changes .* when it runs"):
        gpu.module(model, frozen=effect == "number")(torch.ones(2))
    assert_close([model.buffer, model.plain, STATE], [torch.ones(2)] * 3)
    assert (model.n, Calling.calls, COUNT, model.history, model.array) == (0, 0, 0, [], 0)
    assert not hasattr(model, "last")


def test_a_hook_that_saves_activations_is_refused(gpu, exports):
    model, saved = nn.Sequential(nn.Linear(2, 2)), {}
    model[0].register_forward_hook(lambda layer, inputs, output: saved.update(first=output))
    with pytest.raises(telegpu.GraphError, match="changes 'first'"):
        gpu.module(model)(torch.ones(2))
    assert not saved


def test_a_module_that_writes_to_an_argument_is_refused(gpu, exports):
    with pytest.raises(telegpu.GraphError, match="argument in place"):
        gpu.module(Calling(lambda module, x: x[:1].mul_(2) + 1))(torch.ones(2))
    with pytest.raises(telegpu.GraphError, match="changes a list"):
        gpu.module(Calling(lambda module, x, seen: seen.append(x) or x + 1))(torch.ones(2), [])


def test_what_is_stored_again_at_each_call_is_no_state(gpu, exports):
    from torch.nn.utils import prune

    shaped = Calling(lambda module, x: setattr(module, "shape", x.shape) or x * 2)
    model = nn.Sequential(
        nn.utils.weight_norm(nn.Linear(2, 2)), prune.l1_unstructured(nn.Linear(2, 2), "weight", 1), shaped
    )
    x = torch.randn(3, 2)
    expected = model(x)
    assert_close(gpu.module(model)(x), expected)
    assert type(model[0].weight) is torch.Tensor


DRAWS = {
    "numpy": lambda module, x: x + np.random.rand(),
    "python": lambda module, x: x + random.random(),
    "generator": lambda module, x: x + module.generator.random(),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_a_random_number_from_the_host_is_refused(gpu, exports, draw):
    with pytest.raises(telegpu.GraphError, match="repeat the first draw"):
        gpu.module(Calling(DRAWS[draw]))(torch.ones(2))


def test_a_global_hook_is_refused(gpu, exports):
    model, x = nn.Linear(2, 2), torch.ones(2)
    remote = gpu.module(model)
    remote(x)
    hook = nn.modules.module.register_module_forward_hook(lambda layer, inputs, output: output * 2)
    with hook, pytest.raises(telegpu.GraphError, match="for all modules"):
        remote(x)
    assert_close(remote(x), model(x))


def test_a_module_may_branch_on_whether_gradients_are_enabled(gpu, exports):
    model, x = Calling(lambda module, x: x * 2 if torch.is_grad_enabled() else x * 3), torch.ones(2)
    remote = gpu.module(model)
    for mode in (torch.enable_grad, torch.no_grad, torch.enable_grad, torch.inference_mode):
        with mode():
            assert_close(remote(x), model(x))
    assert len(exports) == 2


@pytest.mark.parametrize("frozen", [False, True])
def test_any_tensor_of_a_module_may_require_a_gradient(gpu, exports, frozen):
    outer, x = torch.ones(2), torch.ones(2)
    options = types.SimpleNamespace(scale=torch.ones(2))
    model = Calling(lambda module, x, options: x * module.plain * module.buffer * outer * options.scale)
    remote = gpu.module(model, frozen=frozen)
    assert not remote(x, options).requires_grad
    for weight in (model.plain, model.buffer, outer, options.scale):
        weight.requires_grad_()
        with pytest.raises(telegpu.GradientError):
            (remote(x, options) + model(x, options)).sum().backward()
        weight.requires_grad_(False)


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    values: object
    rest: object


class Opaque:
    def __init__(self, values):
        self.values = values


def test_a_result_has_values_or_raises_when_it_is_used(gpu, exports):
    model = Calling(lambda module, x: Record(x * 2, [types.SimpleNamespace(y=x + 1), Opaque(x * 3), Opaque(4)]))
    remote = gpu.module(model)
    for x in torch.randn(2, 2):
        actual, expected = remote(x), model(x)
        assert type(actual) is Record and actual.rest[2].values == expected.rest[2].values
        assert_close([actual.values, actual.rest[0].y], [expected.values, expected.rest[0].y])
    for use in (lambda opaque: opaque.values, len, list):
        with pytest.raises(telegpu.GraphError, match="returned a Opaque"):
            use(actual.rest[1])


def test_a_language_model_gives_its_logits_without_its_cache(gpu, exports):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).eval()
    ids = torch.randint(50, (2, 5))
    result = gpu.module(model)(input_ids=ids)
    assert_close(result.logits, model(input_ids=ids).logits)
    with pytest.raises(telegpu.GraphError, match="use_cache=False"):
        result.past_key_values.get_seq_length()


def test_a_dynamic_axis_may_count_from_the_end(gpu, exports):
    remote = gpu.module(nn.Tanh(), dynamic_axes=[-1])
    for x in (torch.randn(2, 3), torch.randn(2, 5)):
        assert_close(remote(x), x.tanh())
    assert len(exports) == 1


def test_an_unsigned_input_computes_in_its_own_type(gpu, exports):
    x = torch.tensor([[1, 200]], dtype=torch.uint8)
    for model in [Calling(lambda module, x: x.T[1:].float() / 255), Calling(lambda module, x: (x * 2).float())]:
        assert_close(gpu.module(model)(x), model(x))


def test_a_failed_export_gives_more_than_its_first_line(gpu, exports):
    def fail(module, x):
        raise ValueError("these were found:\n  the reason")

    with pytest.raises(telegpu.GraphError, match="these were found: the reason"):
        gpu.module(Calling(fail))(torch.ones(2))


PRODUCTS = {
    "gemm": lambda gpu, x, w: gpu.gemm(x, w),
    "operator": lambda gpu, x, w: (telegpu.relu(gpu.tensor(x) @ w)[:] * 1).torch(),
    "upload": lambda gpu, x, w: (x @ gpu.tensor(w)).torch(),
    "stack": lambda gpu, x, w: telegpu.stack([gpu.tensor(x), w], -1).sum(-1).torch(),
    "update": lambda gpu, x, w: gpu.zeros((3, 3)).__iadd__(w).torch(),
    "function": lambda gpu, x, w: gpu.graph(lambda x, w: x @ w)(x, w),
    "captured": lambda gpu, x, w: gpu.graph(lambda x: x @ w)(x),
    "frozen": lambda gpu, x, w: gpu.graph(lambda x: x @ w, frozen=True)(gpu.tensor(x)).torch(),
}


@pytest.mark.parametrize("product", PRODUCTS)
def test_backward_raises_rather_than_leave_out_a_part(gpu, product):
    x, w = torch.rand(3, 3), torch.rand(3, 3, requires_grad=True)
    remote = PRODUCTS[product](gpu, x, w)
    remote += 1
    with pytest.raises(telegpu.GradientError, match="detach"):
        (remote + x @ w).sum().backward()
    w.grad = None
    (remote.detach() + x @ w).sum().backward()
    assert_close(w.grad, x.T @ torch.ones(3, 3))
    assert not PRODUCTS[product](gpu, x, w.detach()).requires_grad
    with torch.no_grad():
        assert not PRODUCTS[product](gpu, x, w).requires_grad


@pytest.mark.parametrize("send", [lambda gpu, x: x, lambda gpu, x: gpu.tensor(x)], ids=["array", "tensor"])
def test_a_frozen_function_requires_a_gradient_when_pytorch_would(gpu, send):
    def requires_grad(result):
        return (result if torch.is_tensor(result) else result.torch()).requires_grad

    x, w = torch.rand(3, 3), torch.rand(3, 3, requires_grad=True)
    doubled = gpu.graph(lambda a: a @ (w * 2), frozen=True)
    for is_enabled in (False, True, False):
        with torch.set_grad_enabled(is_enabled):
            assert requires_grad(doubled(send(gpu, x))) == (x @ (w * 2)).requires_grad
    plain = gpu.graph(lambda a: a @ w, frozen=True)
    for w.requires_grad in (False, True, False):
        assert requires_grad(plain(send(gpu, x))) == (x @ w).requires_grad
    resident = gpu.tensor(w)
    bound = gpu.graph(lambda a: a @ resident, frozen=True)
    assert not requires_grad(bound(send(gpu, x)))
    resident += w.requires_grad_()
    assert requires_grad(bound(send(gpu, x)))


def test_backward_raises_at_a_module_or_a_loaded_graph(gpu, exports, layer_file):
    model, x = nn.Linear(3, 4), torch.randn(2, 3)
    remote = gpu.module(model)
    for result in (remote(x), remote(gpu.tensor(x)).torch(), gpu.load(layer_file)(x, model.weight)["y"]):
        with pytest.raises(telegpu.GradientError):
            (result + model(x)).sum().backward()
    with torch.no_grad():
        assert not remote(x).requires_grad


def test_keywords_and_structured_results(gpu, exports):
    class Mixer(nn.Module):
        def forward(self, x, unused, *, pair, scale=1.0):
            y = x * scale - pair[1]
            return {"sums": (y.sum(0), y, y), "none": None, "same": pair[0]}

    x, y = torch.randn(2, 3), torch.randn(2, 3)
    assert_close(gpu.module(Mixer())(x, x, pair=[x, y], scale=3.0), Mixer()(x, x, pair=[x, y], scale=3.0))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(100, 64), nn.Parameter(torch.randn(32, 64))
        layer = nn.TransformerEncoderLayer(64, 4, 128, activation="gelu", batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), nn.Linear(64, 10)

    def forward(self, ids, padding):
        x = self.words(ids) + self.positions[: ids.shape[1]]
        return self.head(self.encoder(x, src_key_padding_mask=padding))


def texts(batch, length):
    return torch.randint(100, (batch, length)), torch.arange(length) > torch.randint(1, length, (batch, 1))


def test_a_transformer_at_several_sizes(gpu, exports):
    model = Transformer().eval().requires_grad_(False)
    remote, exact = gpu.module(model, dynamic_axes=[0, 1]), copy.deepcopy(model).double()
    for size in [(3, 12), (5, 7), (2, 32)]:
        ids, padding = texts(*size)
        with torch.no_grad():
            actual = remote(ids, padding)
        assert_close(actual, exact(ids, padding).float(), atol=2e-5, rtol=1e-4)
    assert len(exports) == 1


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("precision", "tolerance"), [(None, 5e-5), ("f16", 2e-2)])
def test_a_transformer_agrees_with_itself_run_locally(gpu, exports, place, precision, tolerance):
    model, (ids, padding) = Transformer().eval().to(place), (each.to(place) for each in texts(8, 24))
    assert_close(gpu.module(model, precision=precision)(ids, padding), model(ids, padding), atol=tolerance, rtol=0)


def test_what_cannot_run_is_refused(gpu, exports):
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else x[:1]

    class Determinant(nn.Module):
        def forward(self, x):
            return torch.linalg.det(x)

    with pytest.raises(telegpu.GraphError, match=r"eval\(\)"):
        gpu.module(nn.Sequential(nn.Dropout()))(torch.ones(2))
    with pytest.raises(telegpu.UnsupportedError, match="Determinant.*Det"):
        gpu.module(Determinant())(torch.ones(2, 2))
    with pytest.raises(telegpu.GraphError, match="cannot export"):
        gpu.module(Branching())(torch.ones(2))
    with pytest.raises(telegpu.GraphError, match="no torch.nn.Module"):
        gpu.module(np.sum)
