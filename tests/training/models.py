"""Small models, and what the tests do with them on any device."""

import copy
import sys

import torch
import torchvision
import transformers
from torch import nn
from torch.nn import functional

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(before, after):
            return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(2, after), nn.SiLU(inplace=True))

        self.down = nn.ModuleList([block(3, 8), block(8, 16), block(16, 16)])
        self.up = nn.ModuleList([block(32, 16), nn.ConvTranspose2d(16, 8, 2, 2), nn.Conv2d(16, 4, 1)])

    def forward(self, x):
        fine = self.down[0](x)
        middle = self.down[1](functional.max_pool2d(fine, 2))
        coarse = functional.interpolate(self.down[2](functional.avg_pool2d(middle, 2)), scale_factor=2, mode="bilinear")
        return self.up[2](torch.cat([self.up[1](self.up[0](torch.cat([coarse, middle], 1))), fine], 1))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embedding = nn.Embedding(50, 16, padding_idx=0)
        self.layers = kind(16, 16, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.layers(self.embedding(x))[0][:, -1])


def classes(*shape):
    return torch.randint(4, shape)


def tokens():
    return torch.randint(50, (4, 12))


def gpt2():
    dropouts = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=32, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0, **dropouts
    )
    return transformers.GPT2LMHeadModel(config)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, num_key_value_heads=2, **SIZES))


def bert():
    return transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=50, num_labels=4, **SIZES, **NO_DROPOUT)
    )


def vit():
    return transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=16, patch_size=4, num_labels=4, **SIZES)
    )


MODELS = {
    "mlp": (
        lambda: nn.Sequential(nn.Linear(9, 32), nn.GELU(), nn.Linear(32, 4)),
        lambda: (torch.randn(16, 9), classes(16)),
    ),
    "resnet18": (lambda: torchvision.models.resnet18(num_classes=4), lambda: (torch.randn(8, 3, 32, 32), classes(8))),
    "unet": (UNet, lambda: (torch.randn(2, 3, 16, 16), classes(2, 16, 16))),
    "lstm": (lambda: Recurrent(nn.LSTM), lambda: (tokens()[:, :5], classes(4))),
    "gru": (lambda: Recurrent(nn.GRU), lambda: (tokens()[:, :5], classes(4))),
    "bert": (bert, lambda: (tokens(), classes(4))),
    "vit": (vit, lambda: (torch.randn(4, 3, 16, 16), classes(4))),
    "gpt2": (gpt2, lambda: (tokens(),) * 2),
    "llama": (llama, lambda: (tokens(),) * 2),
}


def losses(place, model, batches, way="plain", precision=None):
    model = copy.deepcopy(model).to(place)
    # A ReLU that flips makes two runs of a deep network drift apart, and AdamW's first steps magnify that.
    is_deep = isinstance(model, torchvision.models.ResNet)
    optimiser = (
        torch.optim.SGD(model.parameters(), 1e-5, 0.9) if is_deep else torch.optim.AdamW(model.parameters(), 3e-3)
    )
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.95)
    forward = torch.compile(model, backend="telegpu") if way == "compiled" else model

    def step(x, y):
        optimiser.zero_grad()
        with torch.autocast(place, precision, enabled=precision is not None):
            is_from_hub = isinstance(model, transformers.PreTrainedModel)
            loss = forward(x, labels=y).loss if is_from_hub else functional.cross_entropy(forward(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 100)
        optimiser.step()
        return loss.detach()

    run = sys.modules["telegpu.torch"].capture(step) if way == "captured" else step
    history = []
    for x, y in batches:
        history.append(run(x.to(place), y.to(place)))
        schedule.step()
    return torch.stack(history).cpu()


def generated(place, model, prompt):
    given = prompt.to(place)
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    return copy.deepcopy(model).to(place).generate(given, attention_mask=torch.ones_like(given), **options).tolist()
