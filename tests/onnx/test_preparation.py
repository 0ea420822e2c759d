"""A model in 16 bits, and with pooling, against ONNX Runtime in f32."""

import json
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest
from conftest import BINARIES, Refused
from huggingface_hub import hf_hub_download
from test_models import MINILM, RANDOM, floats, model_of

# For values near 1.
TOLERANCES = {"f32": 1e-5, "f16": 4e-3, "bf16": 3e-2}
NARROW = pytest.mark.parametrize("precision", ["f16", "bf16"])
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 0, 0, 0]])


def reference(model, inputs):
    return onnxruntime.InferenceSession(model if isinstance(model, str) else model.SerializeToString()).run(
        None, inputs
    )


def assert_close(result, expected, precision, scale=1):
    assert np.isfinite(result).all()
    np.testing.assert_allclose(result, expected, rtol=0, atol=scale * TOLERANCES[precision], strict=True)


def unit(vectors):
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def mean(tokens, mask):
    return ((tokens * mask[..., None]).sum(1) / np.maximum(mask.sum(1, keepdims=True), 1)).astype("f4")


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("flags", [[], ["--no-fuse"]])
def test_minilm_embeds_in_each_precision(desk, precision, flags):
    path = hf_hub_download(MINILM, "onnx/model.onnx")
    ids = np.array([[101, 1037, 6556, 8241, 102], [101, 102, 0, 0, 0], [0, 0, 0, 0, 0]])
    inputs = {"input_ids": ids, "attention_mask": MASK, "token_type_ids": 0 * ids}
    results = desk.run(path, inputs, f"--precision={precision}", "--pooling=mean", "--normalize", *flags)
    assert list(results) == ["embedding"]
    assert_close(results["embedding"], unit(mean(reference(path, inputs)[0], MASK)), precision, scale=0.3)


def computed(operations):
    return [op for op in operations if op != "Constant"]


def test_minilm_in_f16_checks_and_casts_only_its_output(desk):
    path = hf_hub_download(MINILM, "onnx/model.onnx")
    assert computed(desk.operations(path, "--precision=f16")) == [
        *computed(desk.operations(path)),
        "CheckOverflow",
        "Cast",
    ]
    assert desk.operations(path, "--precision=f16", "--pooling=mean").count("CheckOverflow") == 1
    nodes = json.loads(desk.telegpu("inspect", path, "--precision=f16", "--format=json"))["written"]
    heavy = [node for node in nodes if node["op"] in ("MatMul", "Attention", "LayerNormalization", "Gelu")]
    assert len(heavy) == 36 + 6 + 13 + 6 and all(node["dtype"] == "f16" for node in heavy)


@NARROW
@pytest.mark.parametrize("hidden", [-1e4, -1e9, np.finfo("f4").min])
@pytest.mark.parametrize(
    "attention",
    [
        "y = Attention(q, q, q, bias)",
        "t = Transpose<perm = [0, 1, 3, 2]>(q) s = MatMul(q, t) a = Add(s, bias) p = Softmax(a) y = MatMul(p, q)",
        """t = Transpose<perm = [0, 1, 3, 2]>(q) s = MatMul(q, t) b = Cast<to = 9>(m) a = Where(b, s, hidden)
        p = Softmax(a) y = MatMul(p, q)""",
    ],
)
def test_a_mask_gives_the_result_of_f32_even_where_it_hides_every_key(desk, attention, hidden, precision):
    text = f"""(float[3, 2, 5, 4] x, int64[3, 1, 5, 5] m) => (float[3, 2, 5, 4] y) {{ q = MatMul(x, w)
        f = Cast<to = 1>(m) n = Sub(one, f) bias = Mul(n, hidden) {attention} }}"""
    model = model_of(text, 23, w=np.eye(4), one=1, hidden=hidden)
    inputs = {"x": floats(3, 2, 5, 4) / 2, "m": np.tile(MASK[:, None, None], (1, 1, 5, 1))}
    result = desk.run(model, inputs, f"--precision={precision}")["y"]
    # ONNX Runtime's own Attention takes the least f32 for minus infinity.
    rows = 2 if "Attention" in attention and hidden < -1e30 else 3
    assert np.isfinite(result).all()
    assert_close(result[:rows], reference(model, inputs)[0][:rows], precision)


@NARROW
def test_squares_and_sums_that_pass_f16_stay_in_f32(desk, precision):
    text = """(float[2, 300] x) => (float[2, 300] y) { h = MatMul(x, w) s = Mul(h, h) t = ReduceSum(s, last)
        e = Add(t, epsilon) r = Sqrt(e) y = Div(h, r) }"""
    model = model_of(text.replace("{", "{ last = Constant<value_ints = [-1]>()"), w=300 * np.eye(300), epsilon=1e-12)
    inputs = {"x": floats(2, 300) * np.array([[1], [0]], "f4")}
    assert_close(desk.run(model, inputs, f"--precision={precision}")["y"], reference(model, inputs)[0], precision, 0.1)


@NARROW
@pytest.mark.parametrize("side", [4, 20])
@pytest.mark.parametrize("large", [1e5, -1e5])
def test_a_product_with_one_large_weight_stays_in_f32(desk, side, large, precision):
    weight = floats(side, side)
    weight[1, 2] = large
    model = model_of(f"(float[2, {side}] x) => (float[2, {side}] y) {{ y = MatMul(x, w) }}", w=weight)
    inputs = {"x": floats(2, side)}
    result = desk.run(model, inputs, f"--precision={precision}")["y"]
    np.testing.assert_allclose(result, inputs["x"] @ weight, rtol=1e-5, atol=1e-5)


def test_outputs_keep_their_types_and_their_readers(desk):
    text = """(float[2, 4] x) => (float[2, 2] a, float[2, 2] b, float[2, 2] c, int64[2, 1] i) { h = MatMul(x, w)
        a, b = Split<axis = 1>(h) c = Add(a, b) i = ArgMax<axis = 1>(h) }"""
    model, inputs = model_of(text, w=np.eye(4)), {"x": RANDOM.permutation(8).reshape(2, 4).astype("f4")}
    results = desk.run(model, inputs, "--precision=f16")
    for name, expected in zip("abci", reference(model, inputs), strict=True):
        np.testing.assert_array_equal(results[name], expected, strict=True)


def test_only_f32_can_be_changed(desk):
    with pytest.raises(Refused, match="the model is in f16, and only f32 can be changed to bf16"):
        desk.operations(model_of("(float16[2, 2] x) => (float16[2, 2] y) { y = MatMul(x, x) }"), "--precision=bf16")


def encoder(inputs="int64[b, t] attention_mask", outputs="float[b, t, 4] y"):
    body = "embedding = MatMul(x, w) y = Identity(embedding) z = Neg(y) flat = Flatten(y)"
    return model_of(f"(float[b, t, 4] x, {inputs}) => ({outputs}) {{ {body} }}", w=np.eye(4))


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize("method", ["mean", "first"])
def test_pooling(desk, method, normalizes, precision):
    x, flags = floats(3, 5, 4), [f"--pooling={method}", f"--precision={precision}", *["--normalize"] * normalizes]
    result = desk.run(encoder(outputs="float[b, n] flat, float[b, t, 4] y"), {"x": x, "attention_mask": MASK}, *flags)
    expected = mean(x, MASK) if method == "mean" else x[:, 0]
    assert_close(result["embedding"], unit(expected) if normalizes else expected, precision)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(("mask", "flags"), [("attention_mask", []), ("keep", ["--pooling-mask=keep"])])
def test_the_first_token_is_the_first_that_is_no_padding(desk, mask, flags, precision):
    x = floats(3, 5, 4)
    inputs = {"x": x, mask: np.array([[0, 0, 0, 1, 1], [1, 1, 1, 0, 0], [0, 1, 1, 1, 0]])}
    result = desk.run(encoder(f"int64[b, t] {mask}"), inputs, "--pooling=first", f"--precision={precision}", *flags)
    assert_close(result["embedding"], x[[0, 1, 2], [3, 0, 1]], precision)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_the_last_token_is_the_last_that_is_no_padding(desk, precision):
    x = floats(3, 5, 4)
    inputs = {"x": x, "attention_mask": np.array([[0, 0, 0, 1, 1], [1, 1, 1, 0, 0], [0, 1, 1, 1, 0]])}
    result = desk.run(encoder(), inputs, "--pooling=last", f"--precision={precision}")
    assert_close(result["embedding"], x[[0, 1, 2], [4, 2, 3]], precision)


def test_a_model_without_a_mask_has_its_first_token_at_position_0(desk):
    inputs = {"x": floats(3, 5, 4), "types": MASK}
    assert_close(
        desk.run(encoder("int64[b, t] types"), inputs, "--pooling=first")["embedding"], inputs["x"][:, 0], "f32"
    )


@pytest.mark.parametrize("method", ["mean", "first"])
@pytest.mark.parametrize("mask", ["bool[b, t] pad_mask", "int64[b, t] mask", "bool[b, t] src_key_padding_mask"])
def test_a_mask_of_another_name_is_never_guessed_at(desk, mask, method):
    with pytest.raises(Refused, match="needs a mask, which is 1 for a token and 0 for padding"):
        desk.operations(encoder(mask), f"--pooling={method}")


def test_the_load_tester_prepares_a_model_too(desk):
    (desk.folder / "model.onnx").write_bytes(encoder().SerializeToString())
    command = [BINARIES / "telegpu", "--server", desk.server, "bench", "launch", "--duration=200ms", "--json"]

    def bench(*flags):
        return subprocess.run([*command, *flags], cwd=desk.folder, capture_output=True, text=True, check=False)

    done = bench("model.onnx", "--precision=f16", "--pooling=first")
    assert done.returncode == 0 and "model.onnx in f16" in done.stdout, done.stderr
    assert 'no output "v"' in bench("model.onnx", "--pooling=first", "--pooling-output=v").stderr
    assert "are for a model" in bench("--precision=f16").stderr


def test_a_mean_leaves_out_padding_that_is_not_finite(desk):
    x = floats(3, 5, 4)
    spoiled = np.where(MASK[:, :, None] == 1, x, np.float32("nan"))
    result = desk.run(encoder(), {"x": spoiled, "attention_mask": MASK}, "--pooling=mean")
    assert_close(result["embedding"], mean(x, MASK), "f32")


def test_pooling_takes_the_output_and_the_mask_that_are_named(desk):
    model = encoder("bool[b, t] p, bool[b, t] q", "float[b, t, 4] y, float[b, t, 4] z")
    inputs = {"x": floats(3, 5, 4), "p": MASK == 0, "q": MASK == 1}
    result = desk.run(model, inputs, "--pooling=mean", "--pooling-output=z", "--pooling-mask=q")
    assert_close(result["embedding"], mean(-inputs["x"], MASK), "f32")


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        (encoder(outputs="float[b, t, 4] y, float[b, t, 4] z"), [], "several outputs could be pooled"),
        (encoder(outputs="float[b, n] flat"), [], 'batch × tokens × width, unlike "flat"'),
        (encoder("int64[t, b] attention_mask"), [], "pooling needs the mask's batch × tokens"),
        (encoder("int64[1, 1] attention_mask"), [], "pooling needs the mask's batch × tokens"),
        (encoder(), ["--pooling-output=v"], 'no output "v"'),
        (encoder(), ["--pooling-mask=v"], '"v" is no input'),
        (encoder(), ["--pooling-mask=x"], "name an input that is batch × tokens"),
    ],
)
def test_pooling_that_is_unclear_says_what_to_name(desk, model, flags, words):
    with pytest.raises(Refused, match=words):
        desk.operations(model, "--pooling=mean", *flags)


def test_an_output_may_not_replace_a_models_weights(desk):
    model = model_of("(float[1, 4] x) => (float[1, 4] y) { y = MatMul(x, w) }", w=np.eye(4))
    onnx.save(model, desk.folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    weights = (desk.folder / "m.data").read_bytes()
    np.save(desk.folder / "x.npy", floats(1, 4))
    command = [BINARIES / "telegpu", "--server", desk.server, "graph", "run", "m.onnx", "--in=x=x.npy"]
    done = subprocess.run([*command, "-o", "m.data", "--format=npy"], cwd=desk.folder, capture_output=True, check=False)
    assert b"is also the input" in done.stderr
    assert (desk.folder / "m.data").read_bytes() == weights


def attending(masking, dtype="float"):
    text = f"""(float[b, t, 4] x, {dtype}[b, t] attention_mask) => (float[b, t, 4] y) {{
        second = Constant<value_ints = [1]>() k = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, k)
        f = Cast<to = 1>(attention_mask) m = Unsqueeze(f, second) {masking}
        shares = Softmax(a) y = MatMul(shares, x) }}"""
    return model_of(text, zero=0.0, one=1.0, hidden=-1e4)


@pytest.mark.parametrize("dtype", ["float", "int64"])
@pytest.mark.parametrize(
    "masking",
    [
        "a = Add(s, m)",
        "n = Mul(m, hidden) a = Add(n, s)",
        "n = Max(m, hidden) a = Add(s, n)",
        "n = Neg(m) a = Sub(s, n)",
        "n = Less(m, zero) a = Where(n, hidden, s)",
    ],
)
def test_pooling_refuses_a_model_that_takes_0_for_a_token(desk, masking, dtype):
    with pytest.raises(Refused, match='attends to the tokens where the mask "attention_mask" is 0'):
        desk.operations(attending(masking, dtype), "--pooling=mean")


@pytest.mark.parametrize(
    "masking",
    [
        "p = Sub(one, m) n = Mul(p, hidden) a = Add(s, n)",
        "n = Equal(m, zero) a = Where(n, hidden, s)",
        "p = Log(m) n = Max(p, hidden) a = Add(s, n)",
    ],
)
def test_pooling_takes_a_model_that_hides_the_tokens_of_0(desk, masking):
    inputs = {"x": floats(3, 5, 4), "attention_mask": MASK.astype("f4")}
    result = desk.run(attending(masking), inputs, "--pooling=mean")["embedding"]
    assert_close(result, mean(reference(attending(masking), inputs)[0], MASK), "f32")


@pytest.mark.parametrize("method", ["mean", "first"])
@pytest.mark.parametrize("value", [-1e4, 2, 0.5, np.nan])
def test_a_mask_with_other_values_than_0_and_1_fails_its_launch(desk, value, method):
    mask = MASK.astype("f4")
    mask[1, 4] = value
    inputs = {"x": floats(3, 5, 4), "attention_mask": mask}
    with pytest.raises(Refused, match="other values than 0 and 1; send 1 for a token"):
        desk.run(encoder("float[b, t] attention_mask"), inputs, f"--pooling={method}", "--precision=f16")
