"""What a training script does besides computing."""

import copy
import io
import pickle
import textwrap
import types

import pytest
import safetensors.torch
import telegpu
import telegpu.torch
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

DEVICE = "telegpu"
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


def on_both(program, **tolerances):
    torch.manual_seed(0)
    expected = program("cpu")
    torch.manual_seed(0)
    assert_close(program(DEVICE), expected, check_device=False, **tolerances)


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
            macros = len(telegpu.torch._device.device().macros.items())
        optimiser.zero_grad()
        model(x.to(DEVICE)).square().mean().backward()
        optimiser.step()
        schedule.step()
    # A stall of this machine looks like an idle caller, and makes a cut of its own.
    assert counts()[0] - graphs <= 4 and counts()[1] - launches <= 42
    assert len(telegpu.torch._device.device().macros.items()) == macros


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


def test_mistakes_raise_at_once():
    x = torch.zeros(2, 3, device=DEVICE)
    for mistake, kind, words in [
        (lambda: x + torch.zeros(3), RuntimeError, "same device"),
        (lambda: torch.zeros(()).add_(x.sum()), RuntimeError, "same device"),
        (lambda: x @ x, RuntimeError, "reduction dim|cannot be multiplied"),
        (lambda: x @ x.t().half(), RuntimeError, "dtype"),
        (lambda: x.long().add_(0.5), RuntimeError, "cast|not possible"),
        (lambda: x.long().mul_(0.5), RuntimeError, "cast"),
        (lambda: x[:1].expand(2, 3).add_(1), telegpu.RequestError, "read-only"),
        (lambda: x.to("telegpu:1"), RuntimeError, "no device telegpu:1"),
        (lambda: x.view(torch.int32) + 1, NotImplementedError, "cannot view"),
        (lambda: torch.linalg.svd(x), NotImplementedError, "no operator aten._linalg_svd"),
    ]:
        with pytest.raises(kind, match=words):
            mistake()
    assert (x + 1).sum().item() == 6


def test_the_cpu_computes_a_missing_operator_only_if_asked_and_warns_once():
    x = torch.randn(3, 3) + 3 * torch.eye(3)
    telegpu.torch.allow_cpu_fallback()
    try:
        with pytest.warns(UserWarning, match="CPU computes") as warned:
            results = [torch.linalg.inv(x.to(DEVICE)) for _ in range(2)]
    finally:
        telegpu.torch.allow_cpu_fallback(False)
    assert len({str(each.message) for each in warned}) == len(warned) and results[1].device.type == DEVICE
    assert_close(results[1].cpu(), x.inverse())


@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize("good_steps", [0, 3])
@pytest.mark.parametrize("cause", ["memory", "label", "negative label"])
def test_a_failed_step_leaves_the_parameters_intact(limited, cause, good_steps, is_captured):
    def train(place):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 4096), nn.Tanh(), nn.Linear(4096, 3)).to(place)
        optimiser = torch.optim.AdamW(model.parameters())

        def step(x, y):
            optimiser.zero_grad()
            functional.cross_entropy(model(x), y).backward()
            optimiser.step()

        run = telegpu.torch.capture(step) if is_captured and place == DEVICE else step
        x, y = torch.randn(20_000, 2).to(place), torch.randint(3, [20_000]).to(place)
        for _ in range(good_steps):
            run(x[:8], y[:8])
        if place == DEVICE:
            before = copy.deepcopy(model.state_dict())
            bad = {"memory": (x, y), "label": (x[:8], y[:8] + 3), "negative label": (x[:8], y[:8] * 0 - 1)}[cause]
            expected = (
                (torch.OutOfMemoryError, "quota")
                if cause == "memory"
                else (IndexError, r'test_device\.py:\d+": the index (-1|[345]) .* use 0 to 2')
            )
            with pytest.raises(expected[0], match=expected[1]):
                run(*bad)
                telegpu.torch.synchronize()
            assert_close(model.state_dict(), before, rtol=0, atol=0)
        for _ in range(3):
            run(x[:8], y[:8])
        return model(x[:8]).detach()

    actual = train(DEVICE)
    assert actual.isfinite().all()
    # An optimiser that counts its steps on the CPU has counted the failed one too.
    if is_captured or not good_steps:
        assert_close(actual.cpu(), train("cpu"), rtol=1e-3, atol=1e-3)


def test_a_failure_that_nobody_reads_is_raised_once_and_spares_other_work():
    x = torch.ones(3, device=DEVICE)
    telegpu.torch.synchronize()
    innocent = x * 2
    x += x[torch.tensor([0, 1, 9])]
    with pytest.raises(IndexError):
        innocent.cpu()
    assert innocent.tolist() == [2, 2, 2] and x.tolist() == [1, 1, 1]


def test_a_captured_step_follows_what_the_script_changes():
    def program(place):
        model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(place), torch.randn(12, 4).to(place)
        optimiser = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        carried = [torch.zeros(4, device=place)]

        def step(x):
            optimiser.zero_grad()
            y = model(x + carried[0])
            y.sin().sum().backward()
            optimiser.step()
            return y.detach()

        run = telegpu.torch.capture(step) if place == DEVICE else step
        seen = []
        for change in [
            lambda: None,
            lambda: optimiser.param_groups[0].update(lr=0.01),
            model.eval,
            lambda: optimiser.load_state_dict(copy.deepcopy(optimiser.state_dict())),
            lambda: carried.insert(0, carried.pop() + 1),
        ]:
            change()
            seen += [(run(x[at : at + 4]), model[0].weight.grad.clone()) for at in (0, 4, 8)]
        return seen

    on_both(program, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("where", ["step outside", "accumulation", "all inside"])
def test_a_captured_step_keeps_track_of_gradients(where):
    def program(place):
        weights = [torch.zeros(1, device=place, requires_grad=True) for _ in range(2)]
        optimiser = torch.optim.SGD(weights, 1.0)

        def step(x, updates):
            if where == "all inside":
                optimiser.zero_grad()
            ((weights[0] + weights[1]) * x).sum().backward()
            if updates:
                optimiser.step()
            if updates and where == "accumulation":
                optimiser.zero_grad()

        run = telegpu.torch.capture(step) if place == DEVICE else step
        seen = []
        for turn, size in enumerate([4, 4, 4, 4, 2, 4, 4, 2] * 3):
            weights[1].requires_grad_(not 10 < turn < 16)
            run(torch.ones(size), {"step outside": False, "accumulation": turn % 3 == 0, "all inside": True}[where])
            seen += [None if each.grad is None else each.grad.clone() for each in weights]
            if where == "step outside":
                optimiser.step()
                optimiser.zero_grad()
        return seen, [each.detach() for each in weights]

    on_both(program)


def test_a_captured_function_refuses_what_it_could_not_follow():
    for function, argument, words in [
        (lambda x: types.SimpleNamespace(y=x * 2), torch.ones(1), "result cannot be"),
        (lambda batch: batch.x * 2, types.SimpleNamespace(x=torch.ones(1)), "argument cannot be"),
        (lambda x: x.add_(1), torch.ones(1), "argument on the CPU"),
    ]:
        captured = telegpu.torch.capture(function)
        with pytest.raises(telegpu.GraphError, match=words):
            captured(argument)
            captured(argument)


def test_no_optimiser_takes_the_gradients_that_a_failed_step_has_left():
    weights = [nn.Parameter(torch.ones(1, 2, device=DEVICE)) for _ in range(2)]
    optimisers = [torch.optim.SGD([each], 0.1, 0.9) for each in weights]

    def step(label):
        for optimiser in optimisers:
            optimiser.zero_grad(set_to_none=False)
        functional.cross_entropy(weights[0] * weights[1], torch.tensor([label]).to(DEVICE)).backward()
        for optimiser in optimisers:
            optimiser.step()
        telegpu.torch.synchronize()

    step(0)
    step(0)
    before = [each.tolist() for each in weights]
    with pytest.raises(IndexError):
        step(7)
    assert [each.tolist() for each in weights] == before
    step(0)
    assert all(each.tolist() != old for each, old in zip(weights, before, strict=True))


def test_a_step_before_a_second_backward_pass_is_noticed():
    weight, x = (torch.ones(1, device=DEVICE, requires_grad=True) for _ in range(2))
    loss = (weight * x).sum()
    loss.backward(retain_graph=True)
    torch.optim.SGD([weight], 1.0).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_values_that_make_no_sense_raise():
    for mistake, words in [
        (lambda: torch.full([3], torch.nan, device=DEVICE).multinomial(1), "weights must be finite"),
        (lambda: functional.binary_cross_entropy(*torch.tensor([0.5, 2], device=DEVICE)), "between 0 and 1"),
    ]:
        with pytest.raises(RuntimeError, match=rf"test_device.py:\d+: .*{words}"):
            mistake().item()


def test_bytes_and_masks():
    def program(place):
        x = torch.tensor([0, 100, 255], dtype=torch.uint8).to(place)
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval().to(place)
        with torch.no_grad():
            encoded = encoder(torch.randn(1, 3, 8).to(place), src_key_padding_mask=(x > 200)[None])
        return x >> 2, x << 1, encoded

    on_both(program)
    assert torch.tensor([0, 255], dtype=torch.uint8, device=DEVICE).clamp(-1, 256).tolist() == [0, 255]


def test_pickle_and_the_older_format():
    x, file = torch.arange(4.0), io.BytesIO()
    assert_close(pickle.loads(pickle.dumps(x.to(DEVICE))), x.to(DEVICE))
    torch.save(x, file, _use_new_zipfile_serialization=False)
    file.seek(0)
    assert_close(torch.load(file, map_location=DEVICE, weights_only=False), x.to(DEVICE))


def test_a_captured_function_runs_twice_draws_anew_and_cannot_read():
    calls = []
    noisy = telegpu.torch.capture(lambda x: calls.append(1) or x + torch.rand_like(x))
    assert len({noisy(torch.zeros(1)).item() for _ in range(5)}) == 5 and len(calls) == 2
    reading = telegpu.torch.capture(lambda x: x.item())
    reading(torch.zeros(1))
    with pytest.raises(telegpu.GraphError, match="cannot read"):
        reading(torch.zeros(1))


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


def test_ctrl_c_and_a_lost_server_raise_and_python_goes_on(python):
    program = """
        import os, random, signal, threading, torch, telegpu, telegpu.torch
        signal.signal(signal.SIGINT, signal.default_int_handler)
        gpu = telegpu.local("cpu")
        telegpu.torch.use(gpu)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)).to("telegpu")
        optimiser = torch.optim.Adam(model.parameters())

        def step():
            optimiser.zero_grad()
            loss = model(torch.ones(2, 4, device="telegpu")).square().sum()
            loss.backward()
            optimiser.step()
            return loss

        step()
        for _ in range(200):
            try:
                threading.Timer(0.005 + random.random() / 200, os.kill, [os.getpid(), signal.SIGINT]).start()
                while True:
                    step()
            except KeyboardInterrupt:
                pass
        print(step().item() < 1)
        gpu.close()
        try:
            step().item()
        except telegpu.Error as error:
            print(type(error).__name__)
    """
    assert python("-c", textwrap.dedent(program)).split() == ["True", "LeaseLostError"]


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
