"""A captured step follows the script, or refuses."""

import copy
import types

import pytest
import telegpu
import telegpu.torch
import torch
from comparing import DEVICE, on_both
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
