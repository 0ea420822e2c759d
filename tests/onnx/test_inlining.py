"""Local functions and `If`, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from conftest import Refused

HEADER = '<ir_version: 10, opset_import: ["": 18, "own": 1]>\n'
FUNCTION = '<domain: "own", opset_import: ["": 18, "own": 1]>\n'


def parsed(graph, *functions):
    return onnx.parser.parse_model(FUNCTION.join([HEADER + graph, *functions]))


def assert_as_onnxruntime(desk, model, x):
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    for flags in [[], ["--no-fuse"]]:
        np.testing.assert_allclose(desk.run(model, {"x": x}, *flags)["y"], expected, rtol=1e-6, strict=True)


def test_functions_call_each_other_and_pass_attributes_on(desk):
    model = parsed(
        "g (float[n] x) => (float[n] y) { t = own.twice<slope = 0.5>(x)  y = own.leak(t) }",
        "twice<slope> (x) => (y) { t = own.leak<a: float = @slope>(x)  u = own.leak<a: float = @slope>(t)  y = Add(t, u) }",
        "leak<a: float = 0.25> (t) => (x) { x = LeakyRelu<alpha: float = @a>(t) }",
    )
    assert_as_onnxruntime(desk, model, np.array([-8, 3], np.float32))


def test_shapes_choose_a_branch_and_the_other_need_not_fit(desk):
    model = parsed("""g (float[n, m] x) => (y) <int64[1] one = {1}> {
        width = Shape<start = 1>(x)
        is_column = Equal(width, one)
        y = If(is_column) <
            then_branch = a () => (t) { t = Squeeze(x, one) },
            else_branch = b () => (t) <float two = {2}> { t = Mul(x, two) }
        >
    }""")
    for width in [1, 3]:
        assert_as_onnxruntime(desk, model, np.ones((2, width), np.float32))


def test_data_can_choose_a_branch_too(desk):
    model = parsed("""g (float[n] x) => (y) <float zero = {0}> {
        total = ReduceSum<keepdims = 0>(x)
        is_positive = Greater(total, zero)
        y = If(is_positive) <then_branch = a () => (t) { t = Concat<axis = 0>(x, x) }, else_branch = b () => (t) { t = Neg(x) }>
    }""")
    for sign in [1, -1]:
        assert_as_onnxruntime(desk, model, sign * np.arange(5000, dtype=np.float32))


def test_all_that_is_missing_is_named_wherever_it_stands(desk):
    model = parsed(
        """g (float[2, 2] x, bool c) => (y) {
            t = own.f(x)
            y = If(c) <then_branch = a () => (u) { u = Det(t) }, else_branch = b () => (u) { u = own.absent(t) }>
        }""",
        "f (x) => (y) { y = DFT(x) }",
    )
    with pytest.raises(Refused, match="DFT.*Det.*own.absent"):
        desk.operations(model)


def test_functions_that_unfold_without_end_are_refused(desk):
    call = "g (float[1] x) => (y) { y = own.f0(x) }"
    with pytest.raises(Refused, match="must not call itself"):
        desk.operations(parsed(call, "f0 (x) => (y) { y = own.f0(x) }"))
    doubling = [f"f{depth} (x) => (y) {{ t = own.f{depth + 1}(x)  y = own.f{depth + 1}(t) }}" for depth in range(30)]
    with pytest.raises(Refused, match="more than 1 GiB"):
        desk.operations(parsed(call, *doubling, "f30 (x) => (y) { y = Neg(x) }"))
