"""Models that train on the device follow the losses that they have on PyTorch's own."""

import copy

import pytest
import torch
import transformers
from models import MODELS, bert, generated, gpt2, llama, losses, tokens
from reference import on_reference
from torch import nn

STEPS = 20

CASES = [(name, "plain") for name in MODELS]
CASES += [(name, way) for name in ("unet", "gpt2") for way in ("compiled", "captured")]


@pytest.mark.parametrize(("name", "way"), CASES)
def test_losses_follow_the_references(name, way):
    make_model, make_batch = MODELS[name]
    model, batches = make_model(), [make_batch(), make_batch()] * (STEPS // 2)
    expected = on_reference(losses, model, batches)
    assert expected[-2] < 0.95 * expected[0]
    torch.testing.assert_close(
        losses("telegpu", model, batches, way), expected, rtol=1e-2 if name == "resnet18" else 1e-3, atol=0
    )


@pytest.mark.parametrize("name", ["unet", "lstm", "llama"])
def test_losses_under_autocast_stay_near_those_in_f32(name):
    make_model, make_batch = MODELS[name]
    model, batches = make_model(), [make_batch()] * 8
    actual, expected = losses("telegpu", model, batches, precision=torch.bfloat16), on_reference(losses, model, batches)
    assert (actual != expected).any()
    torch.testing.assert_close(actual, expected, rtol=3e-2, atol=0)


@pytest.mark.parametrize("make_model", [gpt2, llama])
def test_generate_gives_the_references_tokens(make_model):
    model, prompt = make_model().eval(), tokens()[:2, :4]
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    assert generated("telegpu", model, prompt) == on_reference(generated, model, prompt)


def test_the_trainer_saves_and_resumes(tmp_path, monkeypatch):
    # The trainer prefers a card of its own machine, which a laptop does not have.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model = bert()
    data = [{"input_ids": x, "labels": x[0] % 4} for _ in range(8) for x in tokens()]

    def train(folder, resumes=None, **options):
        settings = {"max_steps": 8, "save_steps": 4, "learning_rate": 3e-3, "report_to": [], "disable_tqdm": True}
        trainer = transformers.Trainer(
            copy.deepcopy(model),
            transformers.TrainingArguments(tmp_path / folder, **settings, **options),
            train_dataset=data,
        )
        trainer.train(resume_from_checkpoint=resumes)
        return trainer.model

    whole = train("whole")
    resumed = train("resumed", str(tmp_path / "whole" / "checkpoint-4"))
    assert whole.device.type == resumed.device.type == "telegpu"
    saved = type(model).from_pretrained(tmp_path / "whole" / "checkpoint-8")
    x = tokens()
    monkeypatch.delenv("ACCELERATE_TORCH_DEVICE")
    expected = train("cpu", use_cpu=True).eval()(x).logits
    for each in (whole, resumed, saved):
        torch.testing.assert_close(each.eval()(x.to(each.device)).logits.cpu(), expected, rtol=1e-3, atol=1e-4)
