"""Tiny seeded models of each architecture, as Transformers and sentence-transformers save them."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from conftest import Refused, assert_close, serving
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = ["<s>", "<pad>", "</s>", "<unk>", "query:", *(f"w{number}" for number in range(60))]
LABELS = ["no", "maybe", "yes"]
SIZES = {"vocab_size": len(WORDS), "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2}
DECODER = ENCODER | {"num_key_value_heads": 2, "max_position_embeddings": 1200}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
CONFIGS = {
    "bert": ("bert", ENCODER),
    "causal-bert": ("bert", ENCODER | {"is_decoder": True, "hidden_act": "gelu_new"}),
    "roberta": ("roberta", ENCODER | {"type_vocab_size": 1, "max_position_embeddings": 202}),
    "xlm-roberta": ("xlm-roberta", ENCODER | {"type_vocab_size": 1, "hidden_act": "relu", "layer_norm_eps": 0.1}),
    "distilbert": ("distilbert", {"dim": 32, "hidden_dim": 48, "n_heads": 4, "n_layers": 2}),
    "modernbert": (
        "modernbert",
        ENCODER | {"num_hidden_layers": 4, "local_attention": 16, "classifier_pooling": "mean"},
    ),
    "biased-modernbert": ("modernbert", ENCODER | {"norm_bias": True, "mlp_bias": True, "attention_bias": True}),
    "llama": ("llama", DECODER | {"rope_parameters": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}),
    "qwen2": ("qwen2", DECODER | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", DECODER | {"head_dim": 16}),
}
# The pooling, whether it counts the prompt, and the modules after it.
PIPELINES = {
    "cls": ("cls", False, []),
    "max": ("max", False, [Normalize]),
    "joined": (("mean_sqrt_len_tokens", "weightedmean", "lasttoken"), False, []),
    "dense": ("mean", True, [lambda: Dense(32, 20), Normalize, lambda: Dense(20, 8, False, None), Normalize]),
}

EDITED = ["matryoshka", "old-name", "arguments"]


def text(seed, length):
    return " ".join(np.random.default_rng(seed).choice(WORDS[5:], length))


TEXTS = [text(seed, length) for seed, length in enumerate([0, 1, 7, 30, 8, 150, 2])] + ["w1 <pad> w2"]


def save(folder, name, auto_class=transformers.AutoModel, **options):
    kind, sizes = CONFIGS[name]
    torch.manual_seed(0)
    labels = {"id2label": dict(enumerate(LABELS))}
    model = auto_class.from_config(transformers.AutoConfig.for_model(kind, **SIZES, **sizes, **labels)).eval()
    # The usual small weights would make attention uniform, and leave biases and norms without effect.
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, **options)
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    ends = [("<s>", 0), ("</s>", 2)]
    words.post_processor = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> $B:1 </s>:1", ends)
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (kind == "bert")]
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_input_names=inputs, **special)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def edit(file, **changes):
    """A value of None removes its key."""
    merged = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in merged.items() if value is not None}))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("architectures")
    made = {name: save(folder / name, name) for name in CONFIGS}
    for name in CONFIGS:
        made[f"{name}-head"] = save(folder / f"{name}-head", name, transformers.AutoModelForSequenceClassification)
    made["sharded"] = save(folder / "sharded", "qwen3", transformers.AutoModelForCausalLM, max_shard_size="20KB")
    for name, (mode, counts_prompt, after) in PIPELINES.items():
        modules = [Transformer(str(folder / "bert"), max_seq_length=40), Pooling(32, mode, counts_prompt)]
        prompts = {"query": "query: w3 ", "plain": ""}
        modules += [module() for module in after]
        made[name] = SentenceTransformer(modules=modules, prompts=prompts, default_prompt_name="query", device="cpu")
        made[name].save(str(folder / name), create_model_card=False)

    def variant(name, of, settings="", **changes):
        shutil.copytree(folder / of, folder / name)
        (folder / name / "model.toml").write_text(settings)
        edit(folder / name / "config.json", **changes)

    old_keys = {"rope_parameters": None, "layer_types": None}
    variant("old-modernbert", "modernbert", global_rope_theta=160000.0, local_rope_theta=10000.0, **old_keys)
    old_scaling = CONFIGS["llama"][1]["rope_parameters"].copy()
    variant("old-llama", "llama", rope_theta=old_scaling.pop("rope_theta"), rope_scaling=old_scaling, **old_keys)
    variant("last", "bert", '[pooling]\nmethod = "last"')
    for name in ["bert", "modernbert", "qwen3"]:
        for precision in ["f16", "bf16"]:
            variant(f"{name}-{precision}", name, f'precision = "{precision}"')
    variant("regression", "bert-head", problem_type="regression")
    variant("multi-label", "bert-head", problem_type="multi_label_classification")
    for name in ["matryoshka", "old-name", "arguments", "processing", "for-tokens"]:
        variant(name, "dense")
    edit(folder / "matryoshka/config_sentence_transformers.json", truncate_dim=5)
    (folder / "old-name/sentence_bert_config.json").unlink()
    (folder / "old-name/sentence_distilbert_config.json").write_text('{"max_seq_length": 16}')
    edit(folder / "arguments/sentence_bert_config.json", tokenizer_args={"model_max_length": 16})
    edit(folder / "processing/sentence_bert_config.json", processing_kwargs={"text": {"add_special_tokens": False}})
    edit(folder / "for-tokens/2_Dense/config.json", module_input_name="token_embeddings")
    for name in EDITED:
        made[name] = SentenceTransformer(str(folder / name), device="cpu")
    variant("own-code", "bert", auto_map={"AutoModel": "modeling.Model"})
    variant("alibi", "bert", position_embedding_type="alibi")
    variant("yarn", "qwen3", rope_parameters={"rope_type": "yarn", "factor": 4.0})
    variant("unknown", "bert", model_type="mpnet")
    variant("deeper", "bert", num_hidden_layers=3)
    variant("tagger", "bert", architectures=["BertForTokenClassification"])
    with serving(folder) as server:
        yield server, made


def hidden_states(made, texts):
    model, tokenizer = made
    with torch.no_grad():
        return [model.base_model(**tokenizer(each, return_tensors="pt")).last_hidden_state[0] for each in texts]


def means(made, texts):
    return np.stack([tokens.float().mean(0) for tokens in hidden_states(made, texts)])


@pytest.mark.parametrize("name", [*CONFIGS, "old-modernbert", "old-llama"])
def test_embeddings(saved, name):
    server, made = saved
    assert_close(server.embed(name, TEXTS, normalize=False), means(made[name.removeprefix("old-")], TEXTS), 2e-5)


@pytest.mark.parametrize("name", CONFIGS)
def test_classifier_heads(saved, name):
    server, made = saved
    model, tokenizer = made[f"{name}-head"]
    items = [[each] for each in TEXTS] + [[TEXTS[2], TEXTS[3]]]
    with torch.no_grad():
        expected = torch.cat([model(**tokenizer(*item, return_tensors="pt")).logits for item in items])
    assert_close(server.logits(f"{name}-head", items, LABELS), expected, 1e-4)
    best = server.call("/predict", {"model": f"{name}-head", "inputs": items[-1]})[0]
    score, label = expected[-1].softmax(0).max(0)
    assert best == {"label": LABELS[label], "score": pytest.approx(float(score), 1e-4)}


@pytest.mark.parametrize(("name", "function"), [("regression", torch.clone), ("multi-label", torch.sigmoid)])
def test_scores_follow_the_kind_of_problem(saved, name, function):
    server, made = saved
    model, tokenizer = made["bert-head"]
    expected = function(model(**tokenizer(TEXTS[2], return_tensors="pt")).logits).detach()
    assert_close(server.logits(name, [[TEXTS[2]]], LABELS, raw_scores=False), expected, 1e-4)


@pytest.mark.parametrize(("name", "of"), [("sharded", "sharded"), ("last", "bert")])
def test_the_last_token(saved, name, of):
    server, made = saved
    expected = np.stack([tokens[-1] for tokens in hidden_states(made[of], TEXTS)])
    assert_close(server.embed(name, TEXTS, normalize=False), expected, 2e-5)


@pytest.mark.parametrize("name", ["modernbert", "llama", "qwen2"])
def test_texts_past_the_warm_lengths_run_beside_short_ones(saved, name):
    server, made = saved
    texts = [text(seed, length) for seed, length in enumerate([3, 1100, 511, 40, 510, 700])]
    assert_close(server.embed(name, texts, normalize=False), means(made[name], texts), 1e-4)


@pytest.mark.parametrize("name", ["bert", "modernbert", "qwen3"])
@pytest.mark.parametrize(("precision", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_16_bits_are_no_worse_than_twice_pytorchs(saved, tmp_path, name, precision, dtype):
    server, made = saved
    exact = means(made[name], TEXTS)
    _, tokenizer = save(tmp_path, name)
    theirs = means((transformers.AutoModel.from_pretrained(tmp_path, dtype=dtype), tokenizer), TEXTS)
    limit = 2 * (np.linalg.norm(theirs - exact, axis=1) / np.linalg.norm(exact, axis=1)).max()
    assert_close(server.embed(f"{name}-{precision}", TEXTS, normalize=False), exact, limit)


@pytest.mark.parametrize("name", [*PIPELINES, *EDITED])
@pytest.mark.parametrize("prompt", [None, "plain"])
def test_the_modules_of_sentence_transformers(saved, name, prompt):
    server, made = saved
    expected = made[name].encode(TEXTS, prompt_name=prompt, normalize_embeddings=True)
    assert_close(server.embed(name, TEXTS, truncate=True, prompt_name=prompt), expected, 2e-5)


def test_a_text_can_be_cut_on_the_left(saved):
    server, made = saved
    expected = means(made["roberta"], [" ".join(text(1, 300).split()[-198:])])
    options = {"truncate": True, "truncation_direction": "Left", "normalize": False}
    assert_close(server.embed("roberta", [text(1, 300)], **options), expected, 2e-5)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("own-code", "brings its own code, which is never run"),
        ("alibi", "position_embedding_type"),
        ("yarn", "rope_type"),
        ("unknown", "mpnet.* is not among those that are built in.*onnx/model.onnx"),
        ("deeper", "the weights lack .*encoder.layer.2"),
        ("processing", "has processing_kwargs"),
        ("for-tokens", "only modules for the pooled embedding"),
        ("tagger", "only heads that classify a whole text"),
    ],
)
def test_a_model_that_would_compute_something_else_is_refused(saved, name, words):
    with pytest.raises(Refused, match=words):
        saved[0].embed(name, ["w1"])


def test_an_export_takes_the_place_of_an_unknown_architecture(tmp_path):
    model, tokenizer = save(tmp_path / "weights", "bert")
    modules = [Transformer(str(tmp_path / "weights")), Pooling(32, "cls"), Dense(32, 8), Normalize()]
    reference = SentenceTransformer(modules=modules, device="cpu")
    folder = tmp_path / "models/exported"
    reference.save(str(folder), create_model_card=False)
    edit(folder / "config.json", model_type="novel")
    (folder / "onnx").mkdir()
    inputs = dict(tokenizer(TEXTS[2:4], padding=True, return_tensors="pt"))
    shapes = {name: {0: "batch", 1: "tokens"} for name in inputs}
    names = ["last_hidden_state", "pooler_output"]
    torch.onnx.export(model, (), folder / "onnx/model.onnx", kwargs=inputs, dynamic_shapes=shapes, output_names=names)
    at_the_root = shutil.copytree(folder, folder.with_name("at-the-root"))
    for file in (folder / "onnx").iterdir():
        shutil.copy(file, at_the_root)
    (at_the_root / "model.toml").write_text('[pooling]\nmethod = "first"')
    with serving(folder.parent) as server:
        with pytest.raises(Refused, match=r"lacks steps that modules\.json lists"):
            server.embed("at-the-root", TEXTS)
        assert_close(server.embed("exported", TEXTS), reference.encode(TEXTS), 2e-5)
