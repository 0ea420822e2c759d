"""The caller's own kernels."""

import numpy as np
import pytest
import telegpu
from numpy.testing import assert_allclose, assert_array_equal

INDEX = "long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;"
AXPY = telegpu.Kernel(
    f'extern "C" __global__ void axpy(float a, const float *x, const float *y, float *out, long long n) '
    f"{{ {INDEX} if (i < n) out[i] = a * x[i] + y[i]; }}",
    "axpy",
    [2.5, "$0", "$1", "$out", "size($out)"],
)


@pytest.fixture
def private(connect):
    with connect(own_kernels=True) as gpu:
        yield gpu


def test_a_lease_must_ask_for_them(gpu):
    with pytest.raises(telegpu.UnsupportedError, match="kernel"):
        AXPY(gpu.zeros(3), gpu.zeros(3)).numpy()


def test_terms_are_checked_here(gpu):
    with pytest.raises(telegpu.GraphError, match="needs input 1"):
        AXPY(gpu.zeros(3))


@pytest.mark.cuda
def test_alone_and_beside_a_gemm(private, random):
    x, y = random(33, 33), random(33, 33)
    assert_allclose(AXPY(private.tensor(x), y).numpy(), 2.5 * x + y, atol=1e-6)
    function = private.graph(lambda x, y: AXPY(x @ y, x) + 1)
    assert_allclose(function(x, y), 2.5 * (x.astype(float) @ y) + x + 1, atol=1e-4)
    assert any("axpy" in node.kernel for node in function.inspect(x, y).running)


@pytest.mark.cuda
def test_a_result_of_another_type_and_shape(private, random):
    count = telegpu.Kernel(
        f"__global__ void count(const float *x, int *out, int rows, int width) {{ {INDEX} if (i >= rows) return; "
        "int n = 0; for (int j = 0; j < width; j++) n += x[i * width + j] > 0; out[i] = n; }",
        "count",
        ["$0", "$out", "dim($0, 0)", "dim($0, -1)"],
        dtype=np.int32,
        shape=["dim($0, 0)"],
        block=64,
    )
    x = random(100, 7)
    assert_array_equal(count(private.tensor(x)).numpy(), (x > 0).sum(1, dtype=np.int32), strict=True)


@pytest.mark.cuda
def test_one_that_overwrites_its_operand(private):
    source = f"__global__ void bump(float *x, long long n) {{ {INDEX} if (i < n) x[i] += 1; }}"
    bump, x = telegpu.Kernel(source, "bump", ["$0", "size($0)"], writes=[0]), private.zeros(500)

    @telegpu.graph
    def step(x):
        before = x * 10
        bump(x)
        return before + x

    bump(x)
    assert [step(x).numpy()[499] for _ in range(2)] == [12, 23]


@pytest.mark.cuda
def test_the_compilers_error_comes_back(private):
    with pytest.raises(telegpu.KernelError, match="undeclared_name"):
        telegpu.Kernel("__global__ void f(float *x) { *x = undeclared_name; }", "f", ["$out"])(private.zeros(1)).numpy()


@pytest.mark.cuda
def test_a_crash_costs_only_that_lease(private, gpu):
    kept = gpu.full(2, 1)
    crash = telegpu.Kernel("__global__ void f(float *x) { x[1LL << 40] = 1; }", "f", ["$out"])
    with pytest.raises((telegpu.LeaseLostError, telegpu.DeviceError)):
        crash(private.zeros(1)).numpy()
    private.reopen()
    assert private.full(2, 1).sum().item() == kept.sum().item() == 2
