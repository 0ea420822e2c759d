"""What 16 bits would spoil stays in f32, and an overflow of f16 fails its launch. ONNX Runtime is the reference."""

import json

import numpy as np
import pytest
from conftest import Refused
from test_models import floats, model_of
from test_preparation import NARROW, assert_close, reference

OVERFLOW = "overflows past 65504; run the model in bf16"
POSITIONS = np.array([[1], [257], [2049], [4095]])
EYE = np.eye(4)
SCORES = "t = Transpose<perm = [0, 1, 3, 2]>(q) s = MatMul(q, t)"
ATTENTIONS = ["y = Attention(q, q, q, bias)", SCORES + " a = Add(s, bias) shares = Softmax(a) y = MatMul(shares, q)"]


def assert_as_f32(desk, model, inputs, precision, *flags, scale=1):
    result = desk.run(model, inputs, f"--precision={precision}", *flags)["y"]
    assert_close(result, reference(model, inputs)[0], precision, scale)


def dtypes_of(desk, model, op, *flags):
    nodes = json.loads(desk.telegpu("inspect", model, "--precision=f16", "--format=json", *flags))["written"]
    return [node["dtype"] for node in nodes if node["op"] == op]


@NARROW
@pytest.mark.parametrize(
    "angles",
    [
        "f = Cast<to = 1>(p) a = MatMul(f, rates)",
        "f = Cast<to = 1>(p) a = Mul(f, rates)",
        "a = MatMul(real, rates)",
        "r = Gather(table, p) second = Constant<value_ints = [1]>() a = Squeeze(r, second)",
        "c = CumSum(p, first) f = Cast<to = 1>(c) a = Gemm(f, rates)",
    ],
)
def test_angles_keep_their_digits(desk, angles, precision):
    text = f"""(int64[n, 1] p, float[n, 1] real, float[n, 4] x) => (float[n, 4] y) {{ first = Constant<value_int = 0>()
        {angles} w = Cos(a) h = MatMul(x, eye) y = Mul(h, w) }}"""
    rates = np.array([[1, 0.5, 0.75, 0.125]])
    model = model_of(text, 14, rates=rates, table=np.arange(4096)[:, None] * rates, eye=EYE)
    inputs = {"p": POSITIONS, "real": POSITIONS.astype("f4"), "x": np.ones((4, 4), "f4")}
    assert_as_f32(desk, model, inputs, precision)


@NARROW
@pytest.mark.parametrize(
    "rest",
    [
        "p = Sigmoid(h) rest = Sub(one, p)",
        "p = Clip(h, zero, nearly_one) rest = Sub(one, p)",
        "rest = Softmax(h)",
    ],
)
def test_a_logarithm_sees_what_is_left_of_a_value_near_one(desk, rest, precision):
    text = f"(float[1, 4] x) => (float[1, 4] y) {{ h = MatMul(x, eye) {rest} y = Log(rest) }}"
    model = model_of(text, eye=EYE, zero=0.0, one=1.0, nearly_one=1 - 1e-4)
    assert_as_f32(desk, model, {"x": np.array([[7, 9, -20, 1]], "f4")}, precision)


@NARROW
def test_what_is_made_from_positions_alone_is_exact(desk, precision):
    text = "(int64[n, 1] p) => (float[n, 4] y) { f = Cast<to = 1>(p) h = MatMul(f, row) y = MatMul(h, eye) }"
    result = desk.run(model_of(text, row=np.ones((1, 4)), eye=EYE), {"p": POSITIONS}, f"--precision={precision}")
    np.testing.assert_array_equal(result["y"], np.tile(POSITIONS, 4))


@NARROW
@pytest.mark.parametrize("attention", ATTENTIONS)
@pytest.mark.parametrize(
    "bias",
    [
        "f = Cast<to = 1>(p) bias = Mul(f, slope)",
        "r = Gather(table, p) last = Constant<value_ints = [-1]>() bias = Squeeze(r, last)",
        "bias = Identity(real)",
    ],
)
def test_a_bias_for_late_positions_keeps_its_digits(desk, bias, attention, precision):
    text = f"""(float[1, 2, 5, 8] x, int64[5, 5] p, float[5, 5] real) => (float[1, 2, 5, 8] y) {{
        q = MatMul(x, eye) {bias} {attention} }}"""
    model = model_of(text, 23, eye=np.eye(8), slope=0.7, table=0.7 * np.arange(4096)[:, None])
    positions = np.tile(np.arange(4091, 4096), (5, 1))
    inputs = {"x": floats(1, 2, 5, 8) / 2, "p": positions, "real": (0.7 * positions).astype("f4")}
    assert_as_f32(desk, model, inputs, precision)


@NARROW
@pytest.mark.parametrize("hidden", [-1e4, -1e9, np.finfo("f4").min])
@pytest.mark.parametrize("scores", ["h = MatMul(x, eye) s = Add(h, mask)", "s = Gemm(x, eye, mask)"])
def test_a_mask_that_the_caller_sends_stays_in_f32(desk, scores, hidden, precision):
    model = model_of(f"(float[2, 4] x, float[2, 4] mask) => (float[2, 4] y) {{ {scores} y = Softmax(s) }}", eye=EYE)
    mask = np.array([[1, 1, 1, 1], [0, 1, 0, 1]], "f4") * np.float32(hidden)
    assert_as_f32(desk, model, {"x": floats(2, 4), "mask": mask}, precision)


@pytest.mark.parametrize(
    ("body", "constants", "scale"),
    [
        ("h = MatMul(x, eye) y = Div(h, c)", {"c": [1e-8, 1, 1, 1]}, 1),
        ("h = MatMul(x, eye) y = Div(h, given)", {}, 1),
        ("h = MatMul(x, eye) e = Add(h, c) y = Div(h, e)", {"c": np.full(4, 1e-8)}, 1),
        ("y = MatMul(x, c)", {"c": 1e-8 * EYE}, 1e-8),
        ("y = Gemm<alpha = 1e-8>(x, eye)", {}, 1e-8),
        ("t = Transpose(c) y = MatMul(x, t)", {"c": 1e-6 * EYE}, 1e-6),
        ("h = MatMul(x, c) r = Relu(h) y = MatMul(r, d)", {"c": 1e-8 * EYE, "d": 1e3 * EYE}, 1e-5),
        ("h = MatMul(x, c) y = MatMul(h, c)", {"c": 1e-4 * EYE}, 1e-8),
        ("h = MatMul(x, eye) s = Mul(h, c) y = MatMul(s, eye)", {"c": 1e-8}, 1e-8),
        ("h = MatMul(x, c) y = Mul(h, d)", {"c": np.diag([1, 1, 1, 1e-8]), "d": [1, 1, 1, 1e8]}, 1),
        ("y = MatMul(x, c)", {"c": 1e5 * EYE}, 1e5),
        ("h = MatMul(x, c) s = MatMul(h, eye) y = Div(s, d)", {"c": -1e6 * EYE, "d": 1e6}, 1),
    ],
)
def test_constants_that_f16_cannot_hold_stay_in_f32(desk, body, constants, scale):
    model = model_of(f"(float[1, 4] x, float[4] given) => (float[1, 4] y) {{ {body} }}", eye=EYE, **constants)
    inputs = {"x": np.array([[0, 1, 0.5, 0.25]], "f4"), "given": np.array([1e-8, 1, 1, 1], "f4")}
    assert_as_f32(desk, model, inputs, "f16", scale=scale)


def test_a_table_that_f16_cannot_hold_stays_in_f32(desk):
    text = "(int64[n] ids) => (float[n, 4] y) { h = Gather(table, ids) y = MatMul(h, eye) }"
    model = model_of(text, table=1e-8 * floats(50, 4), eye=EYE)
    assert_as_f32(desk, model, {"ids": np.arange(5)}, "f16", scale=1e-8)


def test_products_are_narrow_again_after_a_normalization(desk):
    text = """(float[2, 4] x) => (float[2, 4] y) { h = MatMul(x, large) n = LayerNormalization(h, ones)
        t = Transpose(trained) p = MatMul(n, t) b = Add(p, faint) y = MatMul(b, eye) }"""
    trained = floats(4, 4) / 2
    trained[1, 2] = 1e-9
    model = model_of(text, 17, large=1e6 * EYE, ones=np.ones(4), trained=trained, faint=np.full(4, 1e-9), eye=EYE)
    assert dtypes_of(desk, model, "MatMul") == ["f32", "f16", "f16"]
    assert dtypes_of(desk, model, "Transpose") == dtypes_of(desk, model, "Add") == ["f16"]
    assert_as_f32(desk, model, {"x": floats(2, 4)}, "f16")


def overflowing(body, result="float[n, m] y"):
    """The product `h` overflows f16 where `x` passes 65.5."""
    text = f"""(float[n, 4] x) => ({result}) {{ zero = Constant<value_ints = [0]>() one = Constant<value_ints = [1]>()
        h = MatMul(x, thousand) {body} }}"""
    return model_of(text, 23, thousand=1e3 * EYE, small=1e-3, ones=np.ones(4), negative=-np.ones((4, 4)), limit=9e3)


@pytest.mark.parametrize("flags", [[], ["--no-fuse"]])
@pytest.mark.parametrize(
    ("model", "row"),
    [
        (overflowing("y = Identity(h)"), [1, 70, 1, 1]),
        (overflowing("y = Identity(h)"), [1, 1e5, 1, 1]),
        (overflowing("y = Add(h, h)"), [1, 1, 1, -40]),
        (overflowing("s = Mul(h, small) t = Mul(s, small) y = Tanh(t)"), [70, 1, 1, 1]),
        (overflowing("s = Mul(h, small) y = Less(s, limit)", "bool[n, 4] y"), [70, 1, 1, 1]),
        (overflowing("y = ArgMax<axis = 1>(h)", "int64[n, 1] y"), [70, 80, 1, 1]),
        (overflowing("s = Mul(h, small) t = Mul(s, small) y = Softmax(t)"), [-70, 1, 1, 1]),
        (overflowing("y = Div(limit, h)"), [70, 1, 1, 1]),
        (overflowing("r = RMSNormalization(h, ones) y = Slice(r, zero, one, one)"), [30, 70, 1, 1]),
        (overflowing("s = Mul(h, small) t = Add(s, limit) y = Relu(t)"), [-70, 1, 1, 1]),
        (overflowing("p = MatMul(h, negative) y = Relu(p)"), [70, -60, -60, 1]),
    ],
)
def test_an_overflow_fails_its_launch_whatever_could_hide_it(desk, model, row, flags):
    with pytest.raises(Refused, match=OVERFLOW):
        desk.run(model, {"x": np.array([[1, 2, 3, 4], row], "f4")}, "--precision=f16", *flags)
    tame = {"x": np.array([[1, 2, 3, 4]], "f4")}
    result = desk.run(model, tame, "--precision=f16", *flags)["y"]
    np.testing.assert_allclose(result.astype("f4"), reference(model, tame)[0].astype("f4"), rtol=4e-3)


def test_bf16_runs_what_overflows_f16(desk):
    inputs = {"x": np.array([[1, 70, 1e5, 1]], "f4")}
    result = desk.run(overflowing("y = Identity(h)"), inputs, "--precision=bf16")["y"]
    np.testing.assert_allclose(result, 1e3 * inputs["x"], rtol=1e-2)


def test_a_key_that_overflows_does_not_pass_for_a_masked_one(desk):
    text = """(float[1, 1, 1, 8] q, float[1, 1, 2, 8] x, float[1, 1, 2, 8] v) => (float[1, 1, 1, 8] y) {
        k = MatMul(x, sums) y = Attention(q, k, v) }"""
    inputs = {"q": np.full((1, 1, 1, 8), -1e-6, "f4"), "x": np.ones((1, 1, 2, 8), "f4"), "v": floats(1, 1, 2, 8)}
    inputs["x"][0, 0, 0] = 70
    with pytest.raises(Refused, match=OVERFLOW):
        desk.run(model_of(text, 23, sums=1e3 * np.eye(8)), inputs, "--precision=f16")


def test_a_relu_stays_in_its_product_and_is_right_about_a_negative_overflow(desk):
    model = overflowing("b = Add(h, ones) y = Relu(b)")
    result = desk.run(model, {"x": np.array([[-70, 1, 0, -1]], "f4")}, "--precision=f16")["y"]
    np.testing.assert_array_equal(result, [[0, 1001, 1, 0]])
    steps = [op for op in desk.operations(model, "--precision=f16") if op != "Constant"]
    assert steps[steps.index("MatMul") :][:3] == ["MatMul", "Add", "Relu"]


@pytest.mark.parametrize("body", ["y = Where(seen, h, hidden)", "y = Add(h, mask)", "y = Log(h)", "y = Div(one, h)"])
def test_a_result_that_is_rightly_infinite_is_no_overflow(desk, body):
    text = f"(float[1, 4] x, bool[1, 4] seen, float[1, 4] mask) => (float[1, 4] y) {{ h = MatMul(x, eye) {body} }}"
    model = model_of(text, eye=EYE, hidden=-np.inf, one=1)
    seen = np.array([[False, True, True, True]])
    inputs = {"x": np.array([[0, 1, 2, 4]], "f4"), "seen": seen, "mask": np.where(seen, 0, -np.inf).astype("f4")}
    expected = reference(model, inputs)[0]
    assert np.isinf(expected[0, 0])
    np.testing.assert_allclose(desk.run(model, inputs, "--precision=f16")["y"], expected, rtol=1e-3)


def test_the_callers_nan_passes_and_excuses_no_other_row(desk):
    model = overflowing("y = Identity(h)")
    x = np.array([[np.nan, 1, 1, 1], [1, 2, 3, 4]], "f4")
    np.testing.assert_array_equal(desk.run(model, {"x": x}, "--precision=f16")["y"], reference(model, {"x": x})[0])
    x[1, 0] = 70
    with pytest.raises(Refused, match=OVERFLOW):
        desk.run(model, {"x": x}, "--precision=f16")


@pytest.mark.parametrize("body", ["y = Identity(h)", "s = Mul(h, small) t = Mul(s, small) y = Tanh(t)"])
def test_nan_in_one_token_excuses_no_overflow_in_another(desk, body):
    text = f"(float[b, t, 4] x) => (float[b, t, 4] y) {{ h = MatMul(x, thousand) {body} }}"
    x = np.array([[[np.nan, 1, 1, 1], [70, 1, 1, 1]]], "f4")
    with pytest.raises(Refused, match=OVERFLOW):
        desk.run(model_of(text, thousand=1e3 * EYE, small=1e-3), {"x": x}, "--precision=f16")


def test_a_tiny_input_that_the_model_scales_up_is_no_underflow(desk):
    model = model_of("(float[1, 4] x) => (float[1, 4] y) { r = Mul(x, c) y = MatMul(r, eye) }", eye=EYE, c=1e3)
    assert_as_f32(desk, model, {"x": np.full((1, 4), 1e-6, "f4")}, "f16", scale=1e-3)


@pytest.mark.parametrize("step", ["Identity(x)", "Relu(x)", "Mul(half, x)", "Div(x, half)"])
def test_a_row_that_f16_would_round_away_fails_its_launch(desk, step):
    model = model_of(f"(float[n, 4] x) => (float[n, 4] y) {{ r = {step} y = MatMul(r, eye) }}", eye=EYE, half=0.5)
    x = np.array([[1, 1e-8, 0, 2], [0, 0, 0, 0]], "f4")
    assert_as_f32(desk, model, {"x": x}, "f16")
    assert desk.run(model, {"x": x[:0]}, "--precision=f16")["y"].shape == (0, 4)
    x[1] = 1e-8
    with pytest.raises(Refused, match="x.underflow.*loses inputs below"):
        desk.run(model, {"x": x}, "--precision=f16")


@NARROW
@pytest.mark.parametrize(
    "own",
    [
        "own = ReduceSum(squares, last)",
        "length = ReduceL2<axes = [1]>(x) own = Pow(length, two)",
        "m = ReduceMean<axes = [1]>(squares) own = Mul(m, four)",
        "own = MatMul(squares, ones)",
        """third = Constant<value_ints = [2]>() rows = Unsqueeze(x, last) columns = Unsqueeze(x, third)
            dots = MatMul(rows, columns) own = Squeeze(dots, last)""",
    ],
)
@pytest.mark.parametrize(
    "distances",
    [
        "p = MatMul(x, centres) d = Mul(p, two) a = Sub(own, d) y = Add(a, theirs)",
        "both = Add(own, theirs) y = Gemm<alpha = -2.0>(x, centres, both)",
        "both = Add(own, theirs) half = Div(both, two) p = MatMul(x, centres) y = Sub(half, p)",
        "row = Concat<axis = 1>(x, own) p = MatMul(row, extended) y = Add(p, theirs)",
    ],
)
def test_the_cross_term_of_a_squared_distance_keeps_its_digits(desk, own, distances, precision):
    text = f"""(float[n, 4] x) => (float[n, 3] y) {{ last = Constant<value_ints = [1]>()
        squares = Mul(x, x) {own} {distances} }}"""
    centres = 10 + floats(4, 3) / 4
    constants = {"two": 2.0, "four": 4.0, "ones": np.ones((4, 1)), "extended": np.vstack([-2 * centres, np.ones(3)])}
    model = model_of(text, centres=centres, theirs=(centres**2).sum(0), **constants)
    assert_as_f32(desk, model, {"x": 10 + floats(2, 4) / 4}, precision)
