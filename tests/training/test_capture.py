"""A captured step follows the script, or refuses."""

import copy
import types
import weakref

import pytest
import telegpu
import telegpu.torch
import torch
from comparing import DEVICE, on_both
from models import bert, tokens
from telegpu._aten._storage import contents_of
from torch import nn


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


def test_a_captured_function_runs_twice_draws_anew_and_cannot_read():
    calls = []
    noisy = telegpu.torch.capture(lambda x: calls.append(1) or x + torch.rand_like(x))
    assert len({noisy(torch.zeros(1)).item() for _ in range(5)}) == 5 and len(calls) == 2
    reading = telegpu.torch.capture(lambda x: x.item())
    reading(torch.zeros(1))
    with pytest.raises(telegpu.GraphError, match="cannot read"):
        reading(torch.zeros(1))


def test_a_captured_function_may_read_a_constant_and_keeps_no_activations():
    seen = []

    def function(x):
        doubled = x * 2
        seen.append(weakref.ref(contents_of(doubled.untyped_storage())))
        result = doubled + torch.arange(4, device=DEVICE).sum().item()
        del doubled
        assert seen[-1]() is None
        return result

    captured = telegpu.torch.capture(function)
    assert [captured(torch.tensor([turn])).item() for turn in range(4)] == [6, 8, 10, 12]
    assert len(seen) == 2


def test_a_library_that_looks_at_its_mask_can_be_captured():
    original, ids = bert(), tokens()

    def program(place):
        model = copy.deepcopy(original).to(place)
        optimiser = torch.optim.SGD(model.parameters(), 0.5)

        def step(ids, mask):
            optimiser.zero_grad()
            loss = model(ids, mask, labels=ids[:, 0] % 4).loss
            loss.backward()
            optimiser.step()
            return loss.detach()

        run = telegpu.torch.capture(step) if place == DEVICE else step
        return [run(ids, (torch.arange(12) < length).expand(4, -1).long()) for length in (12, 12, 12, 3, 7)]

    on_both(program, rtol=1e-4, atol=1e-5)


def test_inspecting_a_step_does_not_take_it():
    total = torch.zeros(3, device=DEVICE)
    step = telegpu.torch.capture(lambda x: total.add_(x.sin()))
    with pytest.raises(telegpu.GraphError, match="not been recorded"):
        step.inspect(torch.ones(3))
    for _ in range(3):
        step(torch.ones(3))
    report = step.inspect(torch.ones(3), profile=True)
    assert "Sin" in {node.op for node in report.written} and any(node.time_us for node in report.running)
    torch.testing.assert_close(total.cpu(), 3 * torch.ones(3).sin())
