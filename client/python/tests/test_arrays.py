"""Arrays of every layout and type reach the device, and come back the same."""

import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import telegpu
from numpy.testing import assert_allclose, assert_array_equal


def read_only(a):
    a = a.copy()
    a.flags.writeable = False
    return a


LAYOUTS = {
    "contiguous": lambda a: a,
    "transposed": lambda a: a.T,
    "fortran": np.asfortranarray,
    "strided": lambda a: np.repeat(np.repeat(a, 2, 0), 3, 1)[::2, 1::3],
    "reversed": lambda a: a[::-1, ::-1],
    "big-endian": lambda a: a.astype(">f4"),
    "big-endian fortran": lambda a: np.asfortranarray(a.astype(">f4")),
    "read-only": read_only,
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "unaligned": lambda a: np.frombuffer(b"." + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
    "field": lambda a: np.rec.fromarrays([a, a.astype("i1")])["f0"],
    "unmasked": np.ma.masked_array,
    "memoryview": memoryview,
}


@pytest.mark.parametrize("size", [5, 200, 1100])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(gpu, random, layout, size):
    a, b = LAYOUTS[layout](random(size, size)), random(size, 3)
    expected = np.asarray(a, np.float64)
    assert_array_equal(gpu.tensor(a).numpy(), expected.astype(np.float32), strict=True)
    assert_allclose(gpu.gemm(a, b), expected @ b, atol=1e-3)
    assert_allclose(gpu.gemm(b, a, trans_a=True, trans_b=True), b.T @ expected.T, atol=1e-3)


FLOATS = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (7,), (2, 3, 5)])
@pytest.mark.parametrize("dtype", [*FLOATS, np.int8, np.int32, np.int64, np.longlong, np.bool_])
def test_every_type_keeps_its_bits(gpu, dtype, shape):
    a = np.arange(-4.0, np.prod(shape) - 4).reshape(shape).astype(dtype)
    tensor = gpu.tensor(a)
    back = tensor.numpy()
    assert (tensor.dtype, tensor.shape) == (back.dtype, back.shape) == (a.dtype, shape)
    assert back.tobytes() == a.tobytes()


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "uint32", "uint64"])
def test_every_integer_keeps_its_type_and_computes_in_it(gpu, dtype):
    a = np.array([np.iinfo(dtype).min, 7, np.iinfo(dtype).max], dtype)
    for compute in [
        lambda x: x + x,
        lambda x: ~x,
        lambda x: x > 7,
        lambda x: x.sum(),
        lambda x: x.max(),
        lambda x: x / 2,
    ]:
        assert_array_equal(compute(gpu.tensor(a)).numpy(), compute(a), strict=True)


def test_a_mapped_file_and_a_list(gpu, random, tmp_path):
    np.save(tmp_path / "a.npy", a := random(300, 300))
    assert_array_equal(gpu.tensor(np.load(tmp_path / "a.npy", mmap_mode="r")).numpy(), a)
    assert_array_equal(gpu.tensor([[1, 2]], "f16").numpy(), np.float16([[1, 2]]), strict=True)
    assert gpu.tensor(0.01, "bf16").numpy().view(np.uint16) == 0x3C24


@pytest.mark.parametrize(
    ("values", "dtype", "words"),
    [
        (np.ones(2, complex), None, "imaginary"),
        (np.ones(2, complex), "f32", "imaginary"),
        (np.array(["1"]), "f32", "no type"),
        (np.array([{}]), None, "object"),
        (np.zeros(2, "V2"), None, "bfloat16"),
        (np.zeros(2, "M8[s]"), None, "datetime"),
        (np.ma.masked_less([1.0, 2.0], 2), None, "filled"),
        (np.array([2**63], np.uint64), "i64", "cannot hold 9223372036854775808"),
        ([1.5], "i32", "cannot hold 1.5"),
        ([1], "i8", "int8.*int64"),
        ([300], "int8", "cannot hold 300"),
        ([1e6], "f16", "cannot hold"),
        ([1e6], "f8e4m3", "cannot hold"),
        ([1], "f128", "use one of"),
    ],
)
def test_what_would_be_lost_is_refused(gpu, values, dtype, words):
    with pytest.raises(telegpu.DTypeError, match=words):
        gpu.tensor(values, dtype)


def test_a_contiguous_array_is_not_copied_before_sending(script):
    # In a process of its own, the peak counts Rust's memory too.
    growth = script("""
        def peak():
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        gpu = telegpu.connect()
        a = np.ones((8192, 8192), np.float32)
        samples, before, done = [], peak(), threading.Event()
        def watch():
            while not done.wait(0.002):
                samples.append(peak())
        threading.Thread(target=watch, daemon=True).start()
        assert gpu.tensor(a).sum(0).numpy()[0] == gpu.gemm(a.T, a[0])[0] == 8192
        done.set()
        print((max(samples) - before) / a.nbytes)
    """)
    assert float(growth) < 0.4


def test_only_a_strided_array_is_copied_by_numpy(gpu):
    def peak(a):
        tracemalloc.start()
        gpu.tensor(a)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak / a.nbytes

    a = np.ones((1024, 1024), ml_dtypes.bfloat16)
    assert peak(a) < 0.1 and peak(a[:, ::2]) >= 1


@pytest.mark.parametrize("size", [10, 100_000, 3_000_000])
def test_an_array_may_change_once_the_call_returns(each_way, size):
    a, zero = np.ones(size, np.float32), each_way.zeros(size)
    references = sys.getrefcount(a)
    uploaded = each_way.tensor(a)
    a[:] = 2
    added = zero + a
    a[:] = 3
    assert (uploaded.numpy() == 1).all() and (added.numpy() == 2).all()
    assert sys.getrefcount(a) == references


@pytest.mark.parametrize("size", [10, 3_000_000])
def test_results_are_writable_and_apart(each_way, random, size):
    tensor = each_way.tensor(a := random(size))
    first = tensor.numpy()[1:]
    first += 1
    second = tensor.numpy()
    assert first.flags.aligned
    assert_array_equal(first, a[1:] + 1)
    assert_array_equal(second, a)


def test_a_large_result_is_not_copied_and_is_not_shared_with_the_next(each_way):
    ones = each_way.full(3_000_000, 1)
    tracemalloc.start()
    first = ones.numpy()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < first.nbytes / 10
    first[:] = 2
    for _ in range(2):
        assert (ones.numpy() == 1).all()
    assert (first == 2).all()


def test_gemm_with_all_its_settings(each_way, random):
    a, b, c = random(2, 5, 3), random(4, 5), random(4, dtype=np.float64)
    expected = 2 * a.transpose(0, 2, 1).astype(np.float64) @ b.T - 0.5 * c
    settings = {"alpha": 2, "beta": -0.5, "trans_a": True, "trans_b": True}
    product = each_way.gemm(a, b, c, **settings)
    resident = each_way.gemm(a, each_way.tensor(b), c, **settings)
    assert type(product) is np.ndarray and product.dtype == np.float32 and isinstance(resident, telegpu.Tensor)
    assert_allclose(product, expected, atol=1e-5)
    assert_allclose(resident.numpy(), expected, atol=1e-5)


def test_gemm_in_other_types(gpu, random):
    a, b = random(6, 16), random(16, 4, dtype=np.float64)
    assert_allclose(gpu.gemm(a, b), a @ b, atol=1e-12, strict=True)
    whole = (a * 30).astype(np.int8)
    assert_array_equal(gpu.gemm(whole, whole.T, [1]), whole.astype(np.int32) @ whole.T + 1, strict=True)
    for left, right, settings in [
        (ml_dtypes.bfloat16, ml_dtypes.bfloat16, {}),
        (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, {"scales": (2, 0.5), "output_dtype": "bf16"}),
    ]:
        x, y = a.astype(left), b.astype(right)
        product = gpu.gemm(x, y, **settings)
        assert product.dtype == ml_dtypes.bfloat16
        assert_allclose(product.astype(float), x.astype(float) @ y.astype(float), rtol=1e-2, atol=1e-2)
