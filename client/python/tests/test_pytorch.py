"""PyTorch's tensors, against PyTorch itself."""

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


def test_backward_raises_at_a_module_or_a_loaded_graph(gpu, layer_file):
    model, x = nn.Linear(3, 4), torch.randn(2, 3)
    remote = gpu.module(model)
    for result in (remote(x), remote(gpu.tensor(x)).torch(), gpu.load(layer_file)(x, model.weight)["y"]):
        with pytest.raises(telegpu.GradientError):
            (result + model(x)).sum().backward()
    with torch.no_grad():
        assert not remote(x).requires_grad
