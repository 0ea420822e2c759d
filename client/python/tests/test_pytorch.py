"""PyTorch's tensors and modules, against PyTorch itself."""

import copy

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

    with pytest.raises(telegpu.GraphError, match=r"eval\(\)"):
        gpu.module(nn.Sequential(nn.Dropout()))(torch.ones(2))
    with pytest.raises(telegpu.UnsupportedError, match="Conv2d.*Conv"):
        gpu.module(nn.Conv2d(1, 1, 2))(torch.ones(1, 1, 4, 4))
    with pytest.raises(telegpu.GraphError, match="cannot export"):
        gpu.module(Branching())(torch.ones(2))
    with pytest.raises(telegpu.GraphError, match="no torch.nn.Module"):
        gpu.module(np.sum)
