"""`module`, against PyTorch itself."""

import copy
import dataclasses
import random
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import telegpu

torch = pytest.importorskip("torch")
nn, assert_close = torch.nn, pytest.importorskip("torch.testing").assert_close
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def recordings(monkeypatch):
    from telegpu._aten import _modules

    made, trace = [], _modules.trace
    monkeypatch.setattr(_modules, "trace", lambda *args: made.append(1) or trace(*args))
    return made


def test_a_module_follows_its_weights(gpu, recordings):
    model, x = nn.Sequential(nn.Linear(5, 16), nn.GELU(), nn.Linear(16, 2)), torch.randn(3, 5)
    remote = gpu.module(model)
    assert_close(remote(x), model(x))
    assert_close(remote(2 * x), model(2 * x))
    assert_close(torch.from_numpy(remote(x.numpy())), model(x))
    assert len(recordings) == 1
    model.load_state_dict({name: -weight for name, weight in model.state_dict().items()})
    assert_close(remote(x), model(x))
    assert len(recordings) == 2
    assert_close(remote(gpu.tensor(x)).torch(), model(x))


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
def test_a_module_gives_its_own_result_after_any_change(gpu, recordings, monkeypatch, change):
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
    assert len(recordings) == 2


def test_a_frozen_module_changes_only_on_refresh(gpu):
    model, x = Scaled(), torch.randn(2, 3)
    remote = gpu.module(model, frozen=True)
    before = remote(x)
    model.scale *= 2
    assert_close(remote(x), before)
    remote.refresh()
    assert_close(remote(x), model(x))


def test_a_module_follows_an_argument_that_is_no_array(gpu, recordings):
    class Configured(nn.Module):
        def forward(self, x, config):
            return x * config.scale

    remote, x, config = gpu.module(Configured()), torch.ones(2), type("Config", (), {})()
    for config.scale in (2, 3, 2):
        assert_close(remote(x, config), x * config.scale)
    assert len(recordings) == 2


def test_each_shape_has_its_own_branch_and_all_share_the_weights(gpu, recordings, monkeypatch):
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x) / len(x) if x.shape[0] > 4 else (x - self.bias, x.shape[0])

    uploads, upload = [], telegpu._session.Session.upload
    monkeypatch.setattr(
        telegpu._session.Session, "upload", lambda *args: uploads.append(args[1].shape) or upload(*args)
    )
    model = Branching(2, 2)
    remote = gpu.module(model, dynamic_axes=[0])
    for rows in [3, 8, 5, 3, 8]:
        x = torch.randn(rows, 2)
        assert_close(remote(x), model(x))
    assert len(recordings) == 3
    assert [shape for shape in uploads if shape] == [(2,), (2, 2)]


def fills_its_own_tensor(module, x):
    result = torch.zeros(3, 2)
    row = result[1]
    row += x * module.buffer
    result[2] = 5
    return result * torch.arange(2, device=module.buffer.device), torch.ones(1)


def reshapes_its_own_tensors(module, x):
    turned, result = torch.arange(4.0).view(2, 2), torch.empty(0)
    torch.add(x @ turned, 1, out=result)
    turned.t_().unsqueeze_(0)
    return turned + result, turned.shape[0], result


def casts_for_itself(module, x):
    with torch.autocast("cpu", torch.bfloat16):
        return x[None] @ module.buffer[:, None]


@pytest.mark.parametrize(
    "function",
    [
        reshapes_its_own_tensors,
        casts_for_itself,
        lambda module, x: x if x.device == module.buffer.device else -x,
        lambda module, x: x.view(module.buffer.long().sum(), -1)[module.plain > 0] if module.plain[0] > 0 else x,
        fills_its_own_tensor,
        lambda module, x: x.to("cpu").cpu().to(module.buffer.device, torch.float64).type_as(module.plain),
        lambda module, x: x * module.buffer[0:1].shape[0] * module.plain.tolist()[0] if len(module.buffer) else x,
        lambda module, x: x + (torch.arange(4, device=x.device) > 1).sum().item(),
        lambda module, x: module.buffer[None].T @ x[None],
    ],
)
def test_a_module_may_mix_its_arguments_with_tensors_of_this_machine(gpu, function):
    model = Calling(function)
    remote = gpu.module(model)
    for x in torch.randn(2, 2):
        assert_close(remote(x), model(x))


def test_a_tensor_that_is_passed_twice_is_one_object(gpu):
    remote, x = gpu.module(Calling(lambda module, x, y: x if x is y else x - y)), torch.ones(2)
    assert [remote(x, y).sum() for y in (x, x.clone(), x)] == [2, 0, 2]


def test_a_write_through_numpy_is_refused(gpu):
    def function(module, x):
        values = np.ones(2, "f")
        first = x + (shared := torch.from_numpy(values))
        values += 1
        return first + shared

    with pytest.raises(telegpu.GraphError, match="through NumPy"):
        gpu.module(Calling(function))(torch.ones(2))


@pytest.mark.parametrize("place", [lambda x: "cpu", lambda x: x.device.type])
def test_a_block_without_autocast_stays_in_f32(gpu, place):
    class Exact(nn.Linear):
        def forward(self, x):
            with torch.autocast(place(x), enabled=False):
                return super().forward(x)

    model, x = Exact(9, 9), torch.randn(9)
    assert_close(gpu.module(model, precision="bf16")(x), model(x))


def test_sequences_are_packed_by_lengths_in_a_list(gpu):
    class Packed(nn.LSTM):
        def forward(self, x, lengths):
            packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
            return nn.utils.rnn.pad_packed_sequence(super().forward(packed)[0])[0]

    model, x = Packed(3, 4), torch.randn(5, 2, 3)
    assert_close(gpu.module(model)(x, [2, 5]), model(x, [2, 5]))


def test_threads_record_modules_and_put_pytorchs_settings_back(gpu):
    def settings():
        return torch.cuda.is_current_stream_capturing, torch.backends.mha.get_fastpath_enabled()

    before, model = settings(), nn.Linear(4, 4)
    remote, inputs = gpu.module(model), [torch.randn(rows, 4) for rows in range(1, 40)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(remote, inputs)), [model(x) for x in inputs])
    assert settings() == before


def test_a_module_leaves_pytorch_as_it_was():
    script = """if True:
        import os, signal, sys, telegpu, torch
        before = torch.accelerator.current_accelerator(), signal.getsignal(signal.SIGINT)
        model = torch.nn.Linear(2, 2)
        gpu = telegpu.local("cpu")
        remote = gpu.module(model)
        remote(torch.ones(2))
        assert before == (torch.accelerator.current_accelerator(), signal.getsignal(signal.SIGINT))
        assert "ACCELERATE_TORCH_DEVICE" not in os.environ and "onnx" not in sys.modules
        import telegpu.torch
        telegpu.torch.use(gpu)
        x = torch.ones(3, 2)
        torch.testing.assert_close([remote(x), torch.relu(x.to("telegpu")).cpu()], [model(x), x])
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_an_overflow_in_f16_is_an_error(gpu):
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    x = torch.full([2], 1e6)
    with pytest.raises(telegpu.Error, match="range of f16"):
        gpu.module(model, precision="f16")(x)
    assert_close(gpu.module(model, precision="bf16")(x), model(x))


def test_a_module_that_changes_its_own_state_is_refused(gpu):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(1))

        def forward(self, x):
            return x + self.count.add_(1)

    with pytest.raises(telegpu.GraphError, match="changes a tensor in place"):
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
def test_a_side_effect_is_refused_and_undone(gpu, effect):
    act = EFFECTS[effect]
    model = Calling(lambda module, x: (act(module, x), x * 2)[1])
    with pytest.raises(telegpu.GraphError, match="changes .* when it runs"):
        gpu.module(model, frozen=effect == "number")(torch.ones(2))
    assert_close([model.buffer, model.plain, STATE], [torch.ones(2)] * 3)
    assert (model.n, Calling.calls, COUNT, model.history, model.array) == (0, 0, 0, [], 0)
    assert not hasattr(model, "last")


def test_a_hook_that_saves_activations_is_refused(gpu):
    model, saved = nn.Sequential(nn.Linear(2, 2)), {}
    model[0].register_forward_hook(lambda layer, inputs, output: saved.update(first=output))
    with pytest.raises(telegpu.GraphError, match="changes 'first'"):
        gpu.module(model)(torch.ones(2))
    assert not saved


def test_a_module_that_writes_to_an_argument_is_refused(gpu):
    with pytest.raises(telegpu.GraphError, match="argument in place"):
        gpu.module(Calling(lambda module, x: x[:1].mul_(2) + 1))(torch.ones(2))
    with pytest.raises(telegpu.GraphError, match="changes a list"):
        gpu.module(Calling(lambda module, x, seen: seen.append(x) or x + 1))(torch.ones(2), [])


def test_what_is_stored_again_at_each_call_is_no_state(gpu):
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
    "torch": lambda module, x: x + torch.rand(2),
    "python": lambda module, x: x + random.random(),
    "generator": lambda module, x: x + module.generator.random(),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_a_random_number_from_the_host_is_refused(gpu, draw):
    with pytest.raises(telegpu.GraphError, match="repeat the first draw"):
        gpu.module(Calling(DRAWS[draw]))(torch.ones(2))


def test_a_global_hook_is_refused(gpu):
    model, x = nn.Linear(2, 2), torch.ones(2)
    remote = gpu.module(model)
    remote(x)
    hook = nn.modules.module.register_module_forward_hook(lambda layer, inputs, output: output * 2)
    with hook, pytest.raises(telegpu.GraphError, match="for all modules"):
        remote(x)
    assert_close(remote(x), model(x))


def test_a_module_may_branch_on_whether_gradients_are_enabled(gpu, recordings):
    model, x = Calling(lambda module, x: x * 2 if torch.is_grad_enabled() else x * 3), torch.ones(2)
    remote = gpu.module(model)
    for mode in (torch.enable_grad, torch.no_grad, torch.enable_grad, torch.inference_mode):
        with mode():
            assert_close(remote(x), model(x))
    assert len(recordings) == 2


@pytest.mark.parametrize("frozen", [False, True])
def test_any_tensor_of_a_module_may_require_a_gradient(gpu, frozen):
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


def test_a_result_has_values_or_raises_when_it_is_used(gpu):
    model = Calling(lambda module, x: Record(x * 2, [types.SimpleNamespace(y=x + 1), Opaque(x * 3), Opaque(4)]))
    remote = gpu.module(model)
    for x in torch.randn(2, 2):
        actual, expected = remote(x), model(x)
        assert type(actual) is Record and actual.rest[2].values == expected.rest[2].values
        assert_close([actual.values, actual.rest[0].y], [expected.values, expected.rest[0].y])
    for use in (lambda opaque: opaque.values, len, list):
        with pytest.raises(telegpu.GraphError, match="returned a Opaque"):
            use(actual.rest[1])


def test_a_language_model_gives_its_logits_without_its_cache(gpu):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).eval()
    ids = torch.randint(50, (2, 5))
    result = gpu.module(model)(input_ids=ids)
    assert_close(result.logits, model(input_ids=ids).logits)
    with pytest.raises(telegpu.GraphError, match="use_cache=False"):
        result.past_key_values.get_seq_length()


def test_an_unsigned_input_computes_in_its_own_type(gpu):
    x = torch.tensor([[1, 200]], dtype=torch.uint8)
    for model in [Calling(lambda module, x: x.T[1:].float() / 255), Calling(lambda module, x: (x * 2).float())]:
        assert_close(gpu.module(model)(x), model(x))


def test_a_padded_batch_goes_through_a_model_from_the_hub(gpu):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval()
    remote, ids = gpu.module(model), torch.randint(50, (2, 5))
    for mask in (torch.ones_like(ids), torch.arange(5) < torch.tensor([[5], [2]])):
        assert_close(remote(ids, mask.long()).last_hidden_state, model(ids, mask.long()).last_hidden_state)


def test_keywords_and_structured_results(gpu):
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
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(64, 10)

    def forward(self, ids, padding):
        x = self.words(ids) + self.positions[: ids.shape[1]]
        return self.head(self.encoder(x, src_key_padding_mask=padding))


def texts(batch, length):
    return torch.randint(100, (batch, length)), torch.arange(length) > torch.randint(1, length, (batch, 1))


def test_a_transformer_at_several_sizes(gpu, monkeypatch):
    model = Transformer().eval().requires_grad_(False)
    remote, exact = gpu.module(model), copy.deepcopy(model).double()
    for size in [(3, 12), (5, 7), (2, 32)]:
        ids, padding = texts(*size)
        with torch.no_grad():
            actual = remote(ids, padding)
        # PyTorch's quick way would give other values for the padding.
        with monkeypatch.context() as patch:
            patch.setattr(torch.backends.mha, "get_fastpath_enabled", lambda: False)
            assert_close(actual, exact(ids, padding).float(), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("precision", "tolerance"), [(None, 5e-5), ("f16", 2e-2)])
def test_a_transformer_agrees_with_itself_run_locally(gpu, place, precision, tolerance):
    model, (ids, padding) = Transformer().eval().to(place), (each.to(place) for each in texts(8, 24))
    assert_close(gpu.module(model, precision=precision)(ids, padding), model(ids, padding), atol=tolerance, rtol=0)


def test_what_cannot_run_is_refused(gpu):
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else x[:1]

    class Determinant(nn.Module):
        def forward(self, x):
            return torch.linalg.det(x)

    with pytest.raises(telegpu.GraphError, match=r"eval\(\)"):
        gpu.module(nn.Sequential(nn.Dropout()))(torch.ones(2))
    with pytest.raises(telegpu.UnsupportedError, match="linalg_det"):
        gpu.module(Determinant())(torch.ones(2, 2))
    with pytest.raises(telegpu.GraphError, match="cannot read a tensor's values"):
        gpu.module(Branching())(torch.ones(2))
    with pytest.raises(telegpu.GraphError, match="no torch.nn.Module"):
        gpu.module(np.sum)
