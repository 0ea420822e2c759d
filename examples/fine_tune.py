"""Fine-tunes a model from the Hugging Face hub on a telegpu server, to tell praise from complaints.

It needs `pip install transformers accelerate`. The sentences are made up from a few parts, and stand for your own data.
"""

import argparse
import itertools
import random
import tempfile

import telegpu.torch  # noqa: F401 (Transformers then finds the device by itself)
import transformers

THINGS = ["the soup", "our room", "this film", "the new keyboard", "the lecture", "that train"]
COMPLAINTS = ["was awful", "let me down", "is a waste of money", "could not be worse", "bored everybody"]
PRAISE = ["was wonderful", "made my day", "is worth the price", "could not be better", "delighted everybody"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=40)
    given = parser.parse_args()

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(given.model, num_labels=2)
    # With one length for all, every step is the same graph.
    examples = [
        {**tokenizer(f"{thing} {verdict}", padding="max_length", max_length=12, truncation=True), "labels": label}
        for label, verdicts in enumerate([COMPLAINTS, PRAISE])
        for thing, verdict in itertools.product(THINGS, verdicts)
    ]
    random.shuffle(examples)
    held_out = examples[:12]

    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder, max_steps=given.steps, learning_rate=2e-4, save_strategy="no", disable_tqdm=True, report_to=[]
        )
        trainer = transformers.Trainer(model, settings, train_dataset=examples[len(held_out) :])
        trainer.train()
        scores, labels, _ = trainer.predict(held_out)
    print(f"trained on {model.device}, accuracy {(scores.argmax(1) == labels).mean():.3f}")


if __name__ == "__main__":
    main()
