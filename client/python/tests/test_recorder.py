"""When recorded operations are sent, and what a failure among them costs."""

import threading
import time

import numpy as np
import pytest
import telegpu
from numpy.testing import assert_allclose, assert_array_equal


def counts(gpu):
    """The graphs made so far, and their launches."""
    return gpu._session.lease.counts()


@pytest.mark.parametrize("reads", [False, True])
def test_a_loop_settles_while_its_numbers_and_positions_change(gpu, reads):
    def turns(u, history, numbers):
        for turn in numbers:
            u[1:-1] += 0.3 * 0.999**turn * (u[2:] - 2 * u[1:-1] + u[:-2])
            history[turn] = u[3]
            if reads and turn % 10 == 9:
                float(u[3])

    start = np.arange(9.0) ** 3
    u, history = gpu.tensor(start), gpu.zeros(2000, "f64")
    turns(u, history, range(500))
    graphs, launches = counts(gpu)
    turns(u, history, range(500, 2000))
    # A stall of this machine looks like an idle caller, and makes a cut of its own.
    assert counts(gpu)[0] - graphs <= 6 and counts(gpu)[1] - launches <= 160
    expected = np.zeros(2000)
    turns(start, expected, range(2000))
    assert_allclose(history.numpy(), expected, rtol=1e-9)


def test_an_idle_callers_work_is_sent(gpu):
    x = gpu.zeros(3) + 1
    deadline = time.monotonic() + 60
    while counts(gpu)[1] == 0:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert x.tolist() == [1, 1, 1]


def test_a_launch_takes_a_thousand_tensors(gpu):
    tensors = [gpu.tensor(np.float32([at])) for at in range(1000)]

    @gpu.graph
    def halve():
        for tensor in tensors:
            tensor *= 0.5

    halve()
    halve()
    assert counts(gpu) == (1, 2)
    assert [tensor.item() for tensor in tensors] == [at / 4 for at in range(1000)]


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_a_value_does_not_depend_on_what_is_fused(gpu, random, dtype):
    x = gpu.tensor(random(1000), dtype)
    apart = (((x * 3.1).wait() + 100).wait() - 100).numpy()
    assert_array_equal((x * 3.1 + 100 - 100).numpy(), apart)


@pytest.mark.parametrize("cause", ["index", "memory"])
def test_a_failure_reaches_only_what_depends_on_it(gpu, cause):
    counter, x = gpu.zeros(2).wait(), gpu.tensor([1.0, 2.0])
    add = gpu.graph(lambda: counter.__iadd__(1))
    failed = []
    for turn in range(600):
        counter += 1
        if turn % 250 == 0:
            bad = x[gpu.tensor([5])] if cause == "index" else gpu.zeros((1 << 20, 1 << 18))
            failed += [bad, bad + 1]
        if turn % 100 == 0:
            add()
        x = x + 1
    assert counter.tolist() == [606, 606] and x.tolist() == [601, 602]
    for tensor in failed:
        with pytest.raises((telegpu.OutOfRangeError, telegpu.OutOfMemoryError, telegpu.LimitError)):
            tensor.wait()


def test_threads_that_write_parts_of_one_tensor_lose_nothing(gpu):
    x = gpu.zeros((4, 50))

    def fill(row):
        for column in range(50):
            x[[row], [column]] = column
            x[row] += 0
            x[:, -1:] += 0

    threads = [threading.Thread(target=fill, args=[row]) for row in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert x.tolist() == [list(range(50))] * 4


def test_a_loop_holds_few_of_the_tensors_that_it_drops(backend):
    with telegpu.local(backend, flags=["--max-user-memory", "64MiB"]) as gpu:
        total = gpu.zeros(())
        for _ in range(40):
            total += gpu.tensor(np.ones(1 << 21, np.float32)).mean()
        assert total.item() == 40


def test_a_loop_with_random_branches_settles_too(gpu):
    def turns(x, branches):
        for branch in branches:
            x = x * 0.9 + 1 if branch else x * 0.5
        return x

    branches = np.random.default_rng(0).random(16_000) < 0.5
    x = turns(gpu.zeros(1, "f64"), branches[:12_000])
    graphs, _ = counts(gpu)
    assert turns(x, branches[12_000:]).item() == turns(0.0, branches)
    assert counts(gpu)[0] - graphs < 10


def test_a_failed_tensor_is_mended_in_its_own_memory(backend):
    with telegpu.local(backend, flags=["--max-user-memory", "32MiB"]) as gpu:
        x = gpu.zeros(5 << 20).wait()
        x[gpu.tensor([1 << 30])] = 0
        gpu.synchronize()
        x.assign(3)
        assert x[:2].tolist() == x[-2:].tolist() == [3, 3]


@pytest.mark.parametrize("mebibytes", [8, 40])
def test_writes_in_place_lose_no_tensor_that_has_no_room_for_a_copy(backend, mebibytes):
    def update(x):
        x += 1
        first = x[:8].sum()
        x[5] = 7
        second = x[:8].copy()
        x *= 2
        x -= x[3:4]
        return first, second, x.copy()

    with telegpu.local(backend, flags=["--max-user-memory", f"{mebibytes * 3 // 2}MiB"]) as gpu:
        values = np.arange(mebibytes << 18, dtype=np.float32) % 1000
        x = gpu.tensor(values).wait()
        first, second, whole = update(x)
        expected = update(values)
        assert_array_equal(x.numpy(), values)
        assert first.item() == expected[0]
        assert_array_equal(second.numpy(), expected[1])
        with pytest.raises(telegpu.OutOfMemoryError):
            whole.wait()


def test_a_copy_from_one_tensor_to_another_needs_no_third_when_it_runs_again(backend):
    with telegpu.local(backend, flags=["--max-user-memory", "20MiB"]) as gpu:
        values = np.arange(2 << 20, dtype=np.float32)
        x = gpu.zeros(values.shape).wait()
        y = gpu.tensor(values).wait()
        failed = y[gpu.tensor([1 << 30])]
        x[...] = y
        assert_array_equal(x.numpy(), values)
        with pytest.raises(telegpu.OutOfRangeError):
            failed.wait()
