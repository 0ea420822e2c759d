"""Whole models, against ONNX Runtime, and files that are wrong."""

import collections

import numpy as np
import onnx
import onnxruntime
import pytest
from conftest import Refused
from huggingface_hub import hf_hub_download
from onnx import numpy_helper, parser
from onnx.reference import ReferenceEvaluator
from tokenizers import Tokenizer

MINILM = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "Hello.",
    "A remote GPU that feels local.",
    "The server owns the devices, and a thin client sends tensors.",
]
RANDOM = np.random.default_rng(0)


def model_of(text, opset=13, **weights):
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> model {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x, "f4"), name) for name, x in weights.items())
    return model


def floats(*shape):
    return RANDOM.standard_normal(shape, dtype=np.float32)


def assert_as_onnx_runtime(desk, model, inputs, *flags, tolerance=1e-5):
    session = onnxruntime.InferenceSession(model if isinstance(model, str) else model.SerializeToString())
    results = desk.run(model, inputs, *flags)
    for output, expected in zip(session.get_outputs(), session.run(None, inputs), strict=True):
        np.testing.assert_allclose(results[output.name], expected, rtol=0, atol=tolerance, strict=True)


@pytest.mark.parametrize("flags", [[], ["--no-fuse"]])
@pytest.mark.parametrize("sentences", [SENTENCES[:1], SENTENCES])
def test_minilm_as_published(desk, sentences, flags):
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json")).compile()
    encodings = [tokenizer.encode(sentence) for sentence in sentences]
    length = max(sum(encoding.attention_mask) for encoding in encodings)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {
        name: np.array([(list(getattr(encoding, field)) + [0] * length)[:length] for encoding in encodings])
        for name, field in fields.items()
    }
    assert_as_onnx_runtime(desk, hf_hub_download(MINILM, "onnx/model.onnx"), inputs, *flags, tolerance=1e-4)


def test_what_minilm_spells_out_is_fused(desk):
    operations = collections.Counter(desk.operations(hf_hub_download(MINILM, "onnx/model.onnx")))
    wanted = {"LayerNormalization": 13, "Gelu": 6, "Attention": 6, "ReduceMean": 0, "Erf": 0, "Softmax": 0}
    wanted |= {"Transpose": 0, "Reshape": 0}
    assert {name: operations[name] for name in wanted} == wanted


@pytest.mark.parametrize(("cubic", "is_gelu"), [(0.044715, True), (0.05, False)])
def test_only_the_real_gelu_is_fused(desk, cubic, is_gelu):
    text = """(float[n] x) => (float[n] y) { p = Pow(x, three) c = Mul(p, cubic) s = Add(x, c) u = Mul(root, s)
        t = Tanh(u) g = Add(t, one) h = Mul(x, half) y = Mul(h, g) }"""
    model = model_of(text, three=3, cubic=cubic, root=np.sqrt(2 / np.pi), one=1, half=0.5)
    assert ("Gelu" in desk.operations(model)) == is_gelu
    assert_as_onnx_runtime(desk, model, {"x": 3 * floats(50)})


@pytest.mark.parametrize(("axis", "is_fused"), [(-1, True), (1, False)])
def test_a_normalization_keeps_its_axis_and_its_other_readers(desk, axis, is_fused):
    text = f"""(float[2, 5, 5] x) => (float[2, 5, 5] y, float[2, 5, 5] c) {{ m = ReduceMean<axes = [{axis}]>(x)
        c = Sub(x, m) s = Mul(c, c) v = ReduceMean<axes = [{axis}]>(s) e = Add(epsilon, v) d = Sqrt(e) n = Div(c, d)
        g = Mul(scale, n) y = Add(bias, g) }}"""
    model = model_of(text, epsilon=0.1, scale=floats(5), bias=floats(5))
    assert ("LayerNormalization" in desk.operations(model)) == is_fused
    assert_as_onnx_runtime(desk, model, {"x": floats(2, 5, 5)})


def test_attention_that_broadcasts_its_queries_still_runs(desk):
    text = """(float[1, 2, 1, 4] q, float[3, 2, 5, 4] k) => (float[3, 2, 1, 4] y) {
        t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t) w = Softmax(s) y = MatMul(w, k) }"""
    assert_as_onnx_runtime(desk, model_of(text), {"q": floats(1, 2, 1, 4), "k": floats(3, 2, 5, 4)})


@pytest.mark.parametrize("opset", [11, 12, 13])
@pytest.mark.parametrize("axis", ["", "<axis = 0>", "<axis = -2>", "<axis = 2>"])
@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
def test_softmax_means_what_its_opset_says(desk, op, axis, opset):
    model = model_of(f"(float[a, 3, 4] x) => (float[a, 3, 4] y) {{ y = {op}{axis}(x) }}", opset)
    assert_as_onnx_runtime(desk, model, {"x": floats(2, 3, 4)})


@pytest.mark.parametrize("columns", [1, 2, 3])
def test_from_opset_24_a_short_mask_hides_the_last_keys(desk, columns):
    model = model_of("(float[1, 2, 3, 4] x, float[3, n] m) => (float[1, 2, 3, 4] y) { y = Attention(x, x, x, m) }", 24)
    inputs = {"x": floats(1, 2, 3, 4), "m": floats(3, columns)}
    np.testing.assert_allclose(desk.run(model, inputs)["y"], ReferenceEvaluator(model).run(None, inputs)[0], atol=1e-5)


def test_a_normalization_whose_scale_widens_it_runs_as_written(desk):
    text = """(float[2, 1] x) => (float[2, 4] y) { m = ReduceMean<axes = [-1]>(x) c = Sub(x, m) s = Mul(c, c)
        v = ReduceMean<axes = [-1]>(s) e = Add(v, epsilon) d = Sqrt(e) n = Div(c, d) y = Mul(n, scale) }"""
    assert_as_onnx_runtime(desk, model_of(text, epsilon=0.1, scale=floats(4)), {"x": floats(2, 1)})


ATTENTION = """(float[b, t, 8] x, float[{mask}] m) => (float[b, t, 8] y) {{
    split = Constant<value_ints = [{split}]>() merged = Constant<value_ints = [0, 0, 8]>()
    p = MatMul(x, w) r = Reshape(p, split) q = Transpose<perm = [0, 2, 1, 3]>(r) k = Transpose<perm = [0, 2, 3, 1]>(r)
    s = MatMul(q, k) {scale} a = Add(c, m) z = Softmax(a) o = MatMul(z, q) u = Transpose<perm = [{back}]>(o)
    y = Reshape(u, merged) }}"""
USUAL = {"mask": "n, 1, 1, t", "split": "0, 0, 2, 4", "scale": "c = Mul(s, half)", "back": "0, 2, 1, 3"}
BY_LENGTH = "e = Shape<start = 3>(s) f = Cast<to = 1>(e) c = Div(s, f)"


@pytest.mark.parametrize(
    ("changes", "attentions", "transposes"),
    [
        ({}, 1, 0),
        ({"split": "0, -1, 2, 4"}, 1, 0),
        ({"split": "-1, 2, 2, 4"}, 1, 2),
        ({"back": "0, 2, 3, 1"}, 1, 2),
        ({"scale": BY_LENGTH}, 0, 3),
    ],
)
def test_attention_takes_in_only_what_it_can_do(desk, changes, attentions, transposes):
    model = model_of(ATTENTION.format(**USUAL | changes), 15, w=floats(8, 8) / 3, half=0.5)
    operations = desk.operations(model, "--dim=t=2")
    assert (operations.count("Attention"), operations.count("Transpose")) == (attentions, transposes)
    assert_as_onnx_runtime(desk, model, {"x": floats(3, 2, 8), "m": floats(3, 1, 1, 2)})


def test_attention_is_found_behind_one_projection_that_is_split(desk):
    text = """(float[b, t, 8] x) => (float[b, 2, t, 4] y) {
        rows = Constant<value_ints = [-1, 8]>() heads = Constant<value_ints = [-1, 3, 2, 4]>()
        f = Reshape(x, rows) p = Gemm(f, w) a, b, c = Split<axis = 1>(p)
        ra = Reshape(a, heads) rb = Reshape(b, heads) rc = Reshape(c, heads)
        q = Transpose<perm = [0, 2, 1, 3]>(ra) k = Transpose<perm = [0, 2, 3, 1]>(rb)
        v = Transpose<perm = [0, 2, 1, 3]>(rc) s = MatMul(q, k) z = Softmax(s) y = MatMul(z, v) }"""
    model = model_of(text, 15, w=floats(8, 24) / 3)
    assert "Attention" in desk.operations(model, "--dim=t=3")
    assert_as_onnx_runtime(desk, model, {"x": floats(2, 3, 8)})


def test_a_mask_may_widen_the_batch_of_attention_with_merged_heads(desk):
    model = model_of(ATTENTION.format(**USUAL), w=np.eye(8), half=0.5)
    assert desk.operations(model).count("Attention") == 1
    assert_as_onnx_runtime(desk, model, {"x": floats(1, 5, 8), "m": floats(3, 1, 1, 5)})


@pytest.mark.parametrize(
    "widened",
    [
        "mask = Expand(m, shape)",
        "yes = ConstantOfShape<value = bool[1] {1}>(shape) b = And(seen, yes) mask = Where(b, m, hidden)",
        "b = Expand(seen, shape) mask = Where(b, m, hidden)",
    ],
)
@pytest.mark.parametrize("shape", [(3, 1, 1, 5), (1, 3, 1, 5), (1, 1, 3, 5), (2, 3, 4, 5)])
def test_a_mask_that_is_repeated_widens_the_result_of_attention(desk, widened, shape):
    text = f"""(float[b, h, t, 4] q, float[b, h, 5, 4] k, float[5] m, float[n0, n1, n2, 5] like)
        => (float[y0, y1, y2, 4] y) {{ shape = Shape(like) seen = Greater(m, least) {widened}
        u = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, u) a = Add(s, mask) w = Softmax(a) y = MatMul(w, k) }}"""
    model = model_of(text, hidden=-1e9, least=-0.5)
    assert desk.operations(model).count("Attention") == 1
    inputs = {"q": floats(1, 1, 1, 4), "k": floats(1, 1, 5, 4), "m": floats(5), "like": floats(*shape)}
    assert_as_onnx_runtime(desk, model, inputs)
    assert_as_onnx_runtime(desk, model, inputs, "--precision=f16", tolerance=2e-2)


def test_a_launch_that_only_the_written_steps_can_broadcast_names_the_remedy(desk):
    text = """(float[2, n] x) => (float[2, 4] y) { m = ReduceMean<axes = [-1]>(x) c = Sub(x, m) s = Mul(c, c)
        v = ReduceMean<axes = [-1]>(s) e = Add(v, epsilon) d = Sqrt(e) n = Div(c, d) y = Mul(n, scale) }"""
    model = model_of(text, epsilon=0.1, scale=floats(4))
    inputs = {"x": floats(2, 1)}
    for flags in [[], ["--precision=f16"]]:
        with pytest.raises(Refused, match="must broadcast to.*--no-fuse"):
            desk.run(model, inputs, *flags)
    assert_as_onnx_runtime(desk, model, inputs, "--no-fuse")


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_empty_tensors_are_flattened(desk, shape, axis):
    text = f"""(float[a, b, c] x) => (float[d, e] f, float[a, b, c] s, float[a, b, c] l) {{
        f = Flatten<axis = {axis}>(x) s = Softmax<axis = {axis}>(x) l = LogSoftmax<axis = {axis}>(x) }}"""
    results = desk.run(model_of(text, 11), {"x": floats(*shape)})
    matrix = (np.prod(shape[:axis]), np.prod(shape[axis:]))
    assert [results[name].shape for name in "fsl"] == [matrix, shape, shape]


@pytest.mark.parametrize(
    ("op", "shape", "extents"),
    [
        ("GatherElements<axis = 1>", (2, 7, 3), [4]),
        ("GatherElements<axis = -1>", (3, 1, 2), [5]),
        ("GatherND", (6, 2, 2), [3, 4]),
        ("GatherND<batch_dims = 1>", (3, 6, 2), [4, 5]),
        ("GatherND<batch_dims = 2>", (3, 4, 1), [5]),
    ],
)
def test_each_index_is_checked_against_its_own_axis(desk, op, shape, extents):
    model = model_of(f"(float[a, b, c] x, int64[d, e, {shape[2]}] i) => (float y) {{ y = {op}(x, i) }}")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    inputs = {"x": floats(3, 4, 5), "i": RANDOM.integers(-np.array(extents), extents, shape)}
    assert_as_onnx_runtime(desk, model, inputs, tolerance=0)
    # In the flattened data, each of these would be a neighbour.
    for bad in [extents[-1], -extents[-1] - 1]:
        inputs["i"][1, 0, -1] = bad
        with pytest.raises(Refused, match=f"{op.split('<')[0]}.*index {bad} lies outside an axis of {extents[-1]}"):
            desk.run(model, inputs)


def test_indices_that_are_longer_than_their_data_are_refused(desk):
    model = model_of("(float[a, 2] x, int64[b, 2] i) => (float[b, 2] y) { y = GatherElements<axis = 1>(x, i) }")
    with pytest.raises(Refused, match="cannot be reshaped"):
        desk.run(model, {"x": floats(1, 2), "i": np.zeros((3, 2), "i8")})


def test_dropout_runs_only_for_inference(desk):
    text = "(float[4] x) => (float[4] y) {{ t = Constant<value = bool {{{}}}>() y = Dropout(x, ratio, t) }}"
    assert_as_onnx_runtime(desk, model_of(text.format(0), ratio=0.5), {"x": floats(4)})
    with pytest.raises(Refused, match="training is not supported"):
        desk.operations(model_of(text.format(1), ratio=0.5))


def layer():
    return model_of("(float[?, 20] x) => (float[?, 30] y) { y = Gemm(x, w, b) }", w=floats(20, 30), b=floats(30))


def saved_with_external_data(desk):
    (desk.folder / "inside").mkdir()
    path = desk.folder / "inside" / "model.onnx"
    onnx.save(layer(), path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


def test_external_data(desk):
    assert_as_onnx_runtime(desk, str(saved_with_external_data(desk)), {"x": floats(3, 20)})


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(desk, way):
    path, outside = saved_with_external_data(desk), desk.folder / "weights"
    (path.parent / "weights").rename(outside)
    (path.parent / "link").symlink_to(outside)
    model = onnx.load(path, load_external_data=False)
    for weight in model.graph.initializer:
        weight.external_data[0].value = {"relative": "../weights", "absolute": str(outside), "link": "link"}[way]
    path.write_bytes(model.SerializeToString())
    with pytest.raises(Refused, match="not a file inside the model's folder; copy it there.*--local-dir"):
        desk.operations(path)


def test_external_data_that_is_short_or_missing_is_named(desk):
    path = saved_with_external_data(desk)
    (path.parent / "weights").write_bytes(bytes(100))
    with pytest.raises(Refused, match='"weights" is cut short'):
        desk.operations(path)
    (path.parent / "weights").unlink()
    with pytest.raises(Refused, match="put that file beside the model"):
        desk.operations(path)


def test_a_truncated_model_is_refused_wherever_it_ends(desk):
    whole = layer().SerializeToString()
    for length in [*range(0, len(whole), 97), *range(len(whole) - 8, len(whole))]:
        (desk.folder / "cut.onnx").write_bytes(whole[:length])
        with pytest.raises(Refused, match="not a whole ONNX model"):
            desk.operations("cut.onnx")


def test_a_mutated_model_never_crashes_the_command(desk):
    whole, refused = np.frombuffer(model_of(MUTATED, 11, w=floats(2, 2)).SerializeToString(), np.uint8), 0
    for position in range(len(whole)):
        mutated = whole.copy()
        mutated[position] = RANDOM.choice([0, 1, 9, 127, 255])
        (desk.folder / "mutated.onnx").write_bytes(mutated.tobytes())
        try:
            desk.operations("mutated.onnx")
        except Refused:
            refused += 1
    assert 0 < refused < len(whole)


MUTATED = """(float[n, 2, 2] x) => (float[n, 4] y) { t = Transpose<perm = [0, 2, 1]>(x) p = MatMul(t, w)
    s = Softmax(p) y = Flatten(s) }"""


@pytest.mark.parametrize(
    ("body", "opset", "words"),
    [
        ("a = Det(x) b = DFT(a) y = my.Own(b)", 17, '"DFT", "Det", "my.Own"'),
        ("y = Assign(x, x)", 13, '"Assign"'),
        ("y = Flatten<axis = 9>(x)", 13, "no axis 9"),
        ("y = Relu(x)", 6, "opset 6 is not supported"),
        ("y = Relu(nothing)", 13, '"nothing" is read, but nothing before makes it'),
        ("y = Relu(x) y = Neg(x)", 13, 'two values are named "y"'),
        ("y = MatMul(x, w)", 13, "columns must equal"),
        ("y = Cast<to = 8>(x)", 13, "STRING is not supported"),
        ("z = Relu(x)", 13, '"y" is neither an input nor a node'),
    ],
)
def test_a_model_that_cannot_run_says_why(desk, body, opset, words):
    with pytest.raises(Refused, match=words):
        desk.operations(model_of(f"(float[2, 3] x) => (float[2, 3] y) {{ {body} }}", opset, w=floats(4, 4)))


def test_a_weight_that_disagrees_with_its_shape_is_named(desk):
    model = layer()
    model.graph.initializer[0].dims[0] = 1 << 40
    with pytest.raises(Refused, match='weight "w".*bytes'):
        desk.operations(model)


@pytest.mark.parametrize("flags", [(), ("--precision", "f16")])
def test_a_router_picks_its_experts_by_top_k(desk, flags):
    model = model_of(
        """(float[n, 8] x) => (float[n, k] gates, int64[n, k] experts, float[n, 1] least) {
        scores = MatMul(x, w)
        most = Constant<value_ints = [3]>() count = Shape<start = 1>(scores) both = Concat<axis = 0>(most, count)
        k = ReduceMin(both) top, experts = TopK(scores, k) picked = GatherElements<axis = 1>(scores, experts)
        gates = Add(top, picked) last = ArgMin<axis = 1>(scores) least = GatherElements<axis = 1>(scores, last) }""",
        opset=17,
        w=np.eye(8, 6),
    )
    x = np.stack([RANDOM.permutation(8) for _ in range(5)]).astype(np.float32)
    assert_as_onnx_runtime(desk, model, {"x": x}, *flags)
