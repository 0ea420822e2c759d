"""Writes in place: through views, and when a write fails."""

import json

import numpy as np
import pytest
import telegpu
from numpy.testing import assert_array_equal

VIEWS = ["u[1:]", "u[0]", "u[...]", "u[None]", "u.T", "u.mT", "u.reshape(-1)", "u.swapaxes(0, 1)", "u.T[1:][::-1]"]
VIEWS += ["np.split(u, 2)[0]", "np.expand_dims(u, 0)"]


@pytest.fixture
def load(gpu, tmp_path):
    """Gives a graph of one node, `y`, with the inputs `a` and `b`."""

    def graph(op, shape):
        inputs = [{"name": name, "dtype": "f32", "shape": shape} for name in "ab"]
        nodes = [{"name": "y", "op": op, "inputs": ["a", "b"]}]
        path = tmp_path / "graph.json"
        path.write_text(json.dumps({"version": 1, "inputs": inputs, "nodes": nodes, "outputs": ["y"]}))
        return gpu.load(path)

    return graph


@pytest.fixture
def writes(gpu, load):
    """Every way to overwrite a tensor with the values of another."""
    return {
        "assign": lambda target, new: target.assign(new),
        "subscript": lambda target, new: target.__setitem__(..., new),
        "operator": lambda target, new: target.__iadd__(new - target),
        "op": lambda target, new: telegpu.op("Assign", target, new),
        "function": telegpu.graph(lambda target, new: target.assign(new)),
        "frozen": telegpu.graph(lambda target, new: target.assign(new), frozen=True),
        "captured": lambda target, new: telegpu.graph(lambda new: target.assign(new), frozen=True)(new),
        "out": lambda target, new: load("Max", target.shape).queue({"a": new, "b": new}, out={"y": target}),
        "state": lambda target, new: load("Assign", target.shape)(target, new),
    }


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_and_its_base_see_each_others_writes(gpu, view):
    def program(make):
        u = make(np.arange(4.0).reshape(2, 2))
        taken = eval(view)
        copied = taken.copy()
        u += 1
        taken *= 3
        return u, taken, copied

    for actual, expected in zip(program(gpu.tensor), program(np.array), strict=True):
        assert_array_equal(actual.numpy(), expected, strict=True)


def test_a_write_to_what_a_number_on_the_device_picks_reaches_the_base(gpu):
    def program(u):
        at = u.sum(1).argmax()
        row = u[at]
        u += 1
        row *= 2
        u[at][1:] = 0
        u[at] += 5
        return u

    start = np.arange(6.0).reshape(2, 3)
    for function in (program, gpu.graph(program), gpu.graph(program, frozen=True)):
        assert_array_equal(function(gpu.tensor(start)).numpy(), program(start.copy()))


def test_what_numpy_cannot_write_is_refused(gpu):
    u = gpu.zeros((2, 2))
    for write, words in [
        (lambda: np.broadcast_to(u, (2, 2, 2)).assign(7), "read-only"),
        (lambda: np.broadcast_to(u, (1, 2, 2))[0].assign(7), "read-only"),
        (lambda: gpu.graph(lambda v: v.T.reshape(-1).assign(7), frozen=True)(u.T), "not contiguous"),
        (lambda: u.astype("int8").__setitem__(0, np.int64(300)), "cannot take"),
        (lambda: u[0, 1].assign(7), "assign to the subscript"),
        (lambda: u.sum().__setitem__(..., 7), "scalar"),
        (lambda: u.__setitem__(0, [1, 2, 3]), "do not fit"),
        (lambda: u.__setitem__([0, 2], 7), "outside"),
        (lambda: u.__setitem__(np.ones(3, bool), 7), "mask"),
        (lambda: u.__setitem__(0, ["a", "b"]), "cannot take"),
    ]:
        with pytest.raises(telegpu.RequestError, match=words):
            write()
    assert u.tolist() == [[0, 0], [0, 0]]


def test_every_way_to_write_reaches_the_base_of_a_view(gpu, writes):
    for write in writes.values():
        u = gpu.zeros((2, 3))
        write(u[:, 1:].T, gpu.tensor(np.float32([[1, 2], [3, 4]])))
        assert u.tolist() == [[0, 1, 3], [0, 2, 4]]


def test_what_numpy_would_not_share_is_free_to_change(gpu):
    def program(make):
        x = make(np.arange(6.0)).reshape(2, 3)
        element, picked = x[0, 1], x[[1]]
        x += x[::-1]
        element += 1
        picked *= 2
        left, right = np.split(x * 2, [1], axis=1)
        left -= 1
        return x, element, picked, left, right

    for actual, expected in zip(program(gpu.tensor), program(np.array), strict=True):
        assert_array_equal(actual.numpy(), expected)


NUMBERS = ["x.mean()", "x.min()", "x.argmax()", "x @ x", "x[0] * 1", "np.exp(x[0])", "x[x.argmax()]", "-make(2.0)"]
NUMBERS += ["x.sum().copy()", "x.sum().astype(np.float32)", "np.clip(x[1], 0, 5)", "+make(2.0)"]
NUMBERS += ["make(2.0)", "make(x.sum())", "make(2.0).copy()", "np.copy(x.sum())", "np.where(x[0] > 0, x[0], 1)"]


@pytest.mark.parametrize("number", NUMBERS)
def test_one_number_is_updated_in_place_only_where_numpy_does_that(gpu, number):
    def history(make):
        total = eval(number, {"np": np, "make": make, "x": make(np.arange(4.0))})
        totals = []
        for _ in range(3):
            total += 1
            totals.append(total)
        return [each.item() for each in totals]

    assert history(gpu.tensor) == history(np.array)


def test_wait_raises_the_error_of_an_update(gpu, writes):
    for write in writes.values():
        w = gpu.zeros(3).wait()
        write(w, w[gpu.tensor([0, 1, 9])])
        for _ in range(2):
            with pytest.raises(telegpu.OutOfRangeError):
                w.wait()
        assert w.assign(1).wait().sum().item() == 3


@pytest.mark.parametrize("size", [2, 20_000])
def test_an_array_cannot_be_a_graphs_state(gpu, load, size):
    with pytest.raises(telegpu.RequestError, match="state.*upload it"):
        load("Assign", [size])(np.zeros(size, np.float32), gpu.zeros(size))
