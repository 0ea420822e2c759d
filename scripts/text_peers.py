"""Text models in sentence-transformers, in process. The benchmark `targets` asks for one figure a line.

Each is built from its configuration, with seeded weights and a made-up vocabulary, so nothing is downloaded.
"""

# PyTorch is not there when the types are checked.
# ruff: noqa: ANN401

import contextlib
import random
import statistics
import sys
from functools import cache
from typing import Any

import torch
from peers import answer_questions, seconds_for

# BERT's defaults are BERT-base.
CONFIGS: dict[str, dict[str, int]] = {
    "bert": {},
    "minilm": {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6},
}
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
VOCABULARY_SIZE = 30522
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@cache
def words() -> list[str]:
    seeded = random.Random(0)
    made_up: dict[str, None] = {}
    while len(SPECIAL) + len(made_up) < VOCABULARY_SIZE:
        made_up["".join(seeded.choices("abcdefghijklmnopqrstuvwxyz", k=seeded.randrange(2, 8)))] = None
    return list(made_up)


def save(name: str, folder: str) -> float:
    """Writes a folder as the hub would have it, and returns the number of weights."""
    from transformers import AutoConfig, AutoModel, BertTokenizer

    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model("bert", **CONFIGS[name]))
    vocabulary = {word: number for number, word in enumerate(SPECIAL + words())}
    with contextlib.redirect_stdout(sys.stderr):
        model.save_pretrained(folder)
        BertTokenizer(vocabulary, model_max_length=512).save_pretrained(folder)
    return float(model.num_parameters())


def write_texts(path: str, count: str, shortest: str, longest: str) -> float:
    """Writes texts whose tokens are spread evenly over that range, and returns the tokens of all."""
    seeded = random.Random(1)
    steps = max(int(count) - 1, 1)
    lengths = [int(shortest) + (int(longest) - int(shortest)) * step // steps for step in range(int(count))]
    with open(path, "w", encoding="utf-8") as file:
        # The tokenizer adds two tokens of its own.
        file.writelines(" ".join(seeded.choices(words(), k=length - 2)) + "\n" for length in lengths)
    return sum(lengths)


@cache
def embedder(folder: str) -> Any:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(folder, device=DEVICE)
    return model.half() if DEVICE == "cuda" else model


def encode(folder: str, path: str, batch_size: str, rounds: str) -> float:
    """Returns the median seconds for the unit embeddings of all of a file's lines, on the host."""
    with open(path, encoding="utf-8") as file:
        texts = file.read().splitlines()
    model = embedder(folder)
    options = {"batch_size": int(batch_size), "normalize_embeddings": True, "show_progress_bar": False}
    times = [seconds_for(lambda: model.encode(texts, **options)) for _ in range(int(rounds) + 1)]
    return statistics.median(times[1:])


if __name__ == "__main__":
    answer_questions([save, write_texts, encode])
