"""Mistakes and failures raise, and cost nothing else."""

import copy
import textwrap

import pytest
import telegpu
import telegpu.torch
import torch
from comparing import DEVICE
from torch import nn
from torch.nn import functional
from torch.testing import assert_close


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
                else (IndexError, r'test_failures\.py:\d+": the index (-1|[345]) .* use 0 to 2')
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


def test_a_look_at_an_upload_does_not_wait_for_the_step_before():
    weight = torch.zeros(1, 2, device=DEVICE, requires_grad=True)
    optimiser = torch.optim.SGD([weight], 1.0)

    def step(label):
        telegpu.torch.synchronize()
        functional.cross_entropy(weight, torch.tensor([label]).to(DEVICE)).backward()
        optimiser.step()

    def looks_before_the_failure():
        step(7)
        total = None
        with pytest.raises(IndexError):
            total = torch.ones(3).to(DEVICE).sum().item()
            telegpu.torch.synchronize()
        return total == 3

    step(0)
    step(0)
    # A read that waited would raise the step's failure every time. One that does not wait hears of it only if it is slow.
    assert any(looks_before_the_failure() for _ in range(10))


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
        with pytest.raises(RuntimeError, match=rf"test_failures.py:\d+: .*{words}"):
            mistake().item()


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
