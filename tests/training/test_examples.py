"""The examples learn what they set out to, and the manual's code runs."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def last_number(printed):
    return float(printed.split()[-1])


def test_the_polynomial_is_fitted(python):
    assert last_number(python(ROOT / "examples/fit_polynomial.py", "--steps", 300)) < 0.01


def test_the_cnn_tells_the_shapes_apart(python):
    assert last_number(python(ROOT / "examples/train_cnn.py", "--steps", 50)) > 0.9


def test_a_hub_model_is_fine_tuned(python):
    printed = python(ROOT / "examples/fine_tune.py", "--steps", 16)
    assert "trained on telegpu:0" in printed and last_number(printed) > 0.8


@pytest.mark.parametrize("page", ["start/training.md", "guides/training.md"])
def test_the_manual(python, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    printed = python("-c", "\n".join(blocks))
    # The guide's code checks its own loss.
    assert last_number(printed) < 0.3 if page.startswith("start") else "assert loss" in blocks[-1]
