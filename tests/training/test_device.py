"""What a training script does besides computing."""

import copy
import io
import pickle
import textwrap

import pytest
import safetensors.torch
import telegpu
import telegpu.torch
import torch
from comparing import DEVICE, on_both
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

OPTIMISERS = [
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "Adamax",
    "AdamW",
    "ASGD",
    "LBFGS",
    "Muon",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
]


def test_writes_through_views_reach_their_base_and_its_gradient():
    def program(place):
        x = torch.randn(4, 6).to(place).requires_grad_()
        y = x * 2
        y[1:, ::2].mul_(3)
        y.t()[0] += y[:, 1]
        y.diagonal().zero_()
        y[y > 1] = 1
        y[[0, 0, 3], [1, 2, 5]] = x[2, :3]
        (y.view(2, 12).sin() * y.unfold(1, 3, 3).sum()).sum().backward()
        return y.detach(), x.grad

    on_both(program)


FUSED = [("Adam", {"weight_decay": 0.1, "amsgrad": True}), ("AdamW", {}), ("SGD", {"momentum": 0.9, "nesterov": True})]


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in OPTIMISERS] + [(name, {**options, "fused": True}) for name, options in FUSED],
)
def test_optimiser(name, options):
    def program(place):
        model, x = nn.Linear(5, 4, bias=False).to(place), torch.randn(9, 5).to(place)
        optimiser = getattr(torch.optim, name)(model.parameters(), lr=0.05, **options)

        def closure():
            optimiser.zero_grad()
            loss = (model(x).tanh() - 0.3).square().mean()
            loss.backward()
            return loss

        for _ in range(2 if name == "LBFGS" else 7):
            optimiser.step(closure)
        return model.weight.detach()

    # Muon computes in bf16.
    on_both(program, rtol=0, atol=2e-2 if name == "Muon" else 1e-4)


def test_a_loop_is_one_launch_of_one_graph_while_its_rate_changes(counts):
    model, x = nn.Sequential(nn.Linear(5, 8), nn.Dropout(), nn.Linear(8, 1)).to(DEVICE), torch.randn(9, 5)
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 50)
    for turn in range(44):
        if turn == 4:
            graphs, launches = counts()
            macros = len(telegpu._aten._device.device().macros)
        optimiser.zero_grad()
        model(x.to(DEVICE)).square().mean().backward()
        optimiser.step()
        schedule.step()
    # A stall of this machine looks like an idle caller, and makes a cut of its own.
    assert counts()[0] - graphs <= 4 and counts()[1] - launches <= 42
    assert len(telegpu._aten._device.device().macros) == macros


def test_a_look_at_an_upload_gives_its_present_values():
    weight = torch.zeros(3, device=DEVICE, requires_grad=True)
    optimiser = torch.optim.SGD([weight], 1.0)
    kept = torch.zeros(1).to(DEVICE)
    for turn in range(6):
        x = torch.full([3], float(turn)).to(DEVICE)
        optimiser.zero_grad()
        loss = (weight * x).sum()
        assert (x + 1).sum().item() == 3 * turn + 3
        assert [(torch.arange(3, device=DEVICE) * (turn % 2))[at].item() for at in (1, 2)] == [turn % 2, turn % 2 * 2]
        loss.backward()
        kept += 1
        optimiser.step()
    # A step has written this upload, so a look at it must wait.
    assert (kept * 2).item() == 12 and weight.tolist() == [-15] * 3


def test_attention_is_one_operator_and_its_gradient_sees_the_same_dropout():
    q, k = (torch.randn(1, 1, 64, 8).to(DEVICE) for _ in range(2))
    v = torch.eye(64)[None, None].to(DEVICE).requires_grad_()
    weights = functional.scaled_dot_product_attention(q, k, v, dropout_p=0.5)
    assert "Efficient" in weights.grad_fn.name() and 0.45 < (weights == 0).float().mean() < 0.55
    weights.backward(v.detach())
    assert_close(v.grad.cpu(), weights.detach().cpu().mT)
    assert not torch.equal(weights, functional.scaled_dot_product_attention(q, k, v, dropout_p=0.5))


def test_the_gradient_scaler_skips_a_step_that_overflows():
    def program(place):
        model, x = nn.Linear(3, 2).to(place), torch.randn(4, 3).to(place)
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler(place, init_scale=2.0**19, growth_interval=3)
        for _ in range(10):
            optimiser.zero_grad()
            with torch.autocast(place, torch.float16):
                y = model(x)
            assert y.dtype is torch.float16
            scaler.scale(y.float().square().mean()).backward()
            scaler.step(optimiser)
            scaler.update()
        assert scaler.get_scale() < 2.0**19
        return model.weight.detach(), scaler.get_scale()

    on_both(program, rtol=0, atol=2e-3)


def test_random_numbers_follow_the_seed_and_their_distributions():
    def draws(seed):
        torch.manual_seed(seed)
        ones = torch.ones(40_000, device=DEVICE)
        chances = torch.tensor([0.1, 0.2, 0.7], device=DEVICE)
        return [
            torch.rand_like(ones),
            torch.rand_like(ones),
            torch.randn_like(ones),
            functional.dropout(ones, 0.2),
            torch.randint(-3, 7, ones.shape, device=DEVICE),
            ones.clone().exponential_(2),
            chances.multinomial(len(ones), True),
            chances.expand(len(ones), 3).multinomial(1),
        ]

    first = draws(1)
    assert_close(draws(1), first, rtol=0, atol=0)
    assert not any(map(torch.equal, draws(2), first)) and not torch.equal(first[0], first[1])
    moments = [(0.5, 1 / 12), (0.5, 1 / 12), (0, 1), (1, 0.25), (1.5, 8.25), (0.5, 0.25), (1.6, 0.44), (1.6, 0.44)]
    for numbers, (mean, variance) in zip(first, moments, strict=True):
        assert numbers.float().mean().item() == pytest.approx(mean, abs=0.025 * variance**0.5)
        assert numbers.float().var().item() == pytest.approx(variance, rel=0.07)
    order = torch.randperm(500, device=DEVICE).tolist()
    assert order != sorted(order) == list(range(500))
    own = [torch.rand(5, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(3)) for _ in range(2)]
    assert torch.equal(*own)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_draws_the_same_dropout_again(is_reentrant):
    layers, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8)).to(DEVICE), torch.randn(4, 8).to(DEVICE)
    gradients = []
    for run in (layers, lambda x: checkpoint(layers, x, use_reentrant=is_reentrant)):
        torch.manual_seed(5)
        layers.zero_grad()
        run(x.requires_grad_()).square().sum().backward()
        gradients.append(layers[0].weight.grad)
    assert_close(*gradients)


def test_tied_weights_stay_tied_when_moved_copied_and_saved(tmp_path):
    model = nn.Sequential(nn.Embedding(7, 3), nn.Linear(3, 7), nn.BatchNorm1d(7))
    model[1].weight = model[0].weight
    expected = copy.deepcopy(model.state_dict())
    model.to(DEVICE)
    torch.save(model, tmp_path / "model.pt")
    for each in (model, copy.deepcopy(model), torch.load(tmp_path / "model.pt", weights_only=False)):
        assert each[1].weight is each[0].weight and each[0].weight.device == torch.device(DEVICE, 0)
        assert_close(each.state_dict(), expected, check_device=False)
    assert model.cpu()[1].weight is model[0].weight


def test_saved_tensors_load_on_either_device_and_keep_their_views(tmp_path):
    x = torch.arange(12.0).view(3, 4)
    for source, target in [(DEVICE, "cpu"), ("cpu", DEVICE), (DEVICE, None)]:
        base, file = x.to(source), io.BytesIO()
        torch.save([base, base.t()[1:], base.bfloat16(), base > 3, base[:0].clone()], file)
        file.seek(0)
        loaded = torch.load(file, map_location=target)
        loaded[0] += 1
        assert loaded[1].device.type == (target or source)
        assert_close(loaded, [x + 1, x.t()[1:] + 1, x.bfloat16(), x > 3, x[:0]], check_device=False)
    safetensors.torch.save_file({"a": x.to(DEVICE), "b": x.to(DEVICE) + 1}, tmp_path / "x.safetensors")
    assert_close(safetensors.torch.load_file(tmp_path / "x.safetensors"), {"a": x, "b": x + 1})


def test_a_loader_with_workers_and_pinned_memory():
    total = torch.zeros((), device=DEVICE)
    for batch in torch.utils.data.DataLoader(torch.arange(40.0), 8, shuffle=True, num_workers=2, pin_memory=True):
        total += batch.to(DEVICE, non_blocking=True).sum()
    torch.accelerator.synchronize()
    assert total.to("cpu", non_blocking=True) == 780


def test_an_upload_keeps_the_values_that_it_was_given():
    for size in (5, 5_000_000):
        x = torch.ones(size)
        moved = x.to(DEVICE)
        x.zero_()
        assert moved.sum().item() == size


def test_bytes_and_masks():
    def program(place):
        x = torch.tensor([0, 100, 255], dtype=torch.uint8).to(place)
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval().to(place)
        with torch.no_grad():
            encoded = encoder(torch.randn(1, 3, 8).to(place), src_key_padding_mask=(x > 200)[None])
        return x >> 2, x << 1, encoded

    on_both(program)
    assert torch.tensor([0, 255], dtype=torch.uint8, device=DEVICE).clamp(-1, 256).tolist() == [0, 255]


def test_a_storage_can_be_moved_while_it_is_loaded(tmp_path):
    torch.save(torch.arange(3.0), tmp_path / "x")
    x = torch.load(tmp_path / "x", map_location=lambda storage, _: storage.to(device=torch.device(DEVICE)))
    assert x.device.type == DEVICE and x.tolist() == [0, 1, 2] and x.untyped_storage().new().nbytes() == 0


def test_pickle_and_the_older_format():
    x, file = torch.arange(4.0), io.BytesIO()
    assert_close(pickle.loads(pickle.dumps(x.to(DEVICE))), x.to(DEVICE))
    torch.save(x, file, _use_new_zipfile_serialization=False)
    file.seek(0)
    assert_close(torch.load(file, map_location=DEVICE, weights_only=False), x.to(DEVICE))


def test_memory_is_flat_over_2000_steps(limited):
    def resident_mib(process):
        with open(f"/proc/{process}/statm") as file:
            return int(file.read().split()[1]) / 256

    model, x = nn.Sequential(nn.Linear(256, 16), nn.ReLU(), nn.Linear(16, 1)).to(DEVICE), torch.randn(256, 256)
    optimiser = torch.optim.SGD(model.parameters(), 1e-3)
    marks = []
    # The batches add up to four times the quota.
    for turn in range(2001):
        optimiser.zero_grad()
        model(x.to(DEVICE)).square().mean().backward()
        optimiser.step()
        if turn in (300, 2000):
            telegpu.torch.synchronize()
            marks.append([resident_mib("self"), resident_mib(limited.server.pid)])
    assert all(after - before < 16 for before, after in zip(*marks, strict=True)), marks


def test_a_script_for_cuda_runs_unchanged(python, tmp_path):
    program = """
        import io, sys, torch
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        torch.cuda.manual_seed_all(0)
        model = torch.nn.Linear(3, 1).cuda()
        optimiser = torch.optim.AdamW(model.parameters())
        scaler = torch.amp.GradScaler("cuda")
        for x in torch.utils.data.DataLoader(torch.ones(4, 3), 2, pin_memory=True):
            with torch.autocast(device_type="cuda", dtype=torch.bfloat16):
                y = model(x.to(device) + x.cuda() + x.to("cuda:0") + torch.ones(3, device="cuda"))
            scaler.scale(y.sum()).backward()
            scaler.step(optimiser)
            scaler.update()
        torch.cuda.synchronize()
        file = io.BytesIO()
        torch.save(torch.nn.Linear(1, 1).to("cuda").weight.cpu(), file)
        file.seek(0)
        print(y.device, y.dtype, scaler.is_enabled(), torch.load(file, map_location="cuda").device, *sys.argv[1:])
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(program))
    printed = python("-m", "telegpu.torch", tmp_path / "script.py", "--flag")
    assert printed == "telegpu:0 torch.bfloat16 True telegpu:0 --flag"
