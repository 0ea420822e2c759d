"""Seeded random programs of views, subscripts and writes, against NumPy."""

# The programs are text, so that a failure can show them.
# ruff: noqa: S102

import os
import random

import numpy as np
import pytest
import telegpu
from numpy.testing import assert_array_equal

PROGRAMS = int(os.environ.get("TELEGPU_TEST_PROGRAMS", "40"))


class Writer:
    """Writes a program line by line, and runs each in NumPy to learn the shapes for the next."""

    def __init__(self, seed, may_wait):
        self.random = random.Random(seed)
        self.may_wait = may_wait
        self.lines = []
        self.scope = {"np": np, "make": np.array}
        self.names = []
        for _ in range(2):
            shape = [self.random.randint(1, 5) for _ in range(self.random.randint(1, 4))]
            self.bind(f"make(np.arange({np.prod(shape)}).reshape({shape}))")
        self.start = len(self.lines)
        while len(self.lines) < 16:
            name = self.random.choice(self.names)
            self.random.choice([self.view, self.view, self.pick, self.compute, self.write, self.write])(name)

    def run(self, line):
        try:
            exec(line, self.scope)
        except (IndexError, ValueError):
            return False
        self.lines.append(line)
        return True

    def bind(self, expression, is_view=True):
        name = f"t{len(self.lines)}"
        # NumPy may lay a result out as its operand was, which would decide whether a later reshape is a view.
        if self.run(f"{name} = {expression}" if is_view else f"{name} = ({expression}).copy()"):
            value = self.scope[name]
            if isinstance(value, np.ndarray) and value.size and value.ndim <= 5:
                self.names.append(name)

    def cut(self, extent):
        bound = lambda: self.random.choice([None, self.random.randint(-extent - 1, extent + 1)])
        part = slice(bound(), bound(), self.random.choice([1, 1, 2, -1, -2]))
        return repr(self.random.choice([self.random.randrange(-extent, extent), slice(None), part, part]))

    def array(self, values):
        return self.random.choice(["make({})", "np.array({})", "{}"]).format(values)

    def key(self, name, picks):
        extents = list(self.scope[name].shape)
        count = self.random.randint(1, 4)
        items = []
        while extents and self.random.random() < 0.85:
            draw = self.random.random()
            if draw < 0.1:
                items.append("None")
            elif draw < 0.2 and "..." not in items:
                items.append("...")
                kept = self.random.randint(0, len(extents))
                extents = extents[len(extents) - kept :]
            elif picks and draw < 0.55:
                extent = extents.pop(0)
                shape = self.random.choice([(count,), (count,), (2, 1), ()])
                values = [self.random.randrange(-extent, extent) for _ in range(int(np.prod(shape)))]
                items.append(self.array(np.reshape(values, shape).tolist()))
            elif picks and draw < 0.7:
                shape = [extents.pop(0) for _ in range(self.random.randint(0, min(2, len(extents))))]
                values = np.reshape([self.random.random() < 0.6 for _ in range(int(np.prod(shape)))], shape).tolist()
                items.append(self.array(values) if self.may_wait else f"np.array({values})")
            else:
                items.append(self.cut(extents.pop(0)))
        return f"{name}[({''.join(item + ', ' for item in items)})]"

    def view(self, name):
        value = self.scope[name]
        order = self.random.sample(range(value.ndim), value.ndim)
        factor = self.random.choice([each for each in range(1, value.size + 1) if value.size % each == 0])
        choices = [self.key(name, False)] * 3 + [f"{name}.transpose({order})", f"{name}.reshape({factor}, -1)"]
        self.bind(self.random.choice(choices))

    def pick(self, name):
        self.bind(self.key(name, True), is_view=False)

    def compute(self, name):
        self.bind(self.random.choice([f"{name} * 3 - 1", f"{name} + {self.random.choice(self.names)}"]), is_view=False)

    def write(self, name):
        picks = self.random.random() < 0.5
        target = self.key(name, picks)
        if self.random.random() < 0.15:
            self.run(f"{name}[{name} > {self.random.randint(0, 20)}] = {self.random.randint(-9, 9)}")
            return
        try:
            shape = np.shape(eval(target, self.scope))
        except IndexError:
            return
        thin = [self.random.choice([1, extent]) for extent in shape[self.random.randint(0, len(shape)) :]]
        fresh = [f"make(np.arange({np.prod(each, dtype=int)}).reshape({each}) + 100)" for each in (shape, thin)]
        sources = [*fresh, str(self.random.randint(-9, 9))]
        # Where a write to picked elements overlaps its source, NumPy's own result depends on its order of work.
        if not picks:
            sources += [self.key(self.random.choice(self.names), False), f"{target}[::-1]" if shape else "1"]
        self.run(f"{target} {self.random.choice(['=', '=', '+=', '-='])} {self.random.choice(sources)}")


@pytest.mark.parametrize("way", ["together", "one by one", "function", "frozen"])
def test_random_programs_agree_with_numpy(gpu, way):
    for seed in range(PROGRAMS):
        writer = Writer(f"{way} {seed}", may_wait=way in ("together", "one by one"))
        scope = {"np": np, "make": gpu.tensor}
        exec("\n".join(writer.lines[: writer.start]), scope)
        given = {name: scope[name] for name in ("t0", "t1")}

        def run(t0, t1, writer=writer):
            scope = {"np": np, "make": gpu.tensor, "t0": t0, "t1": t1}
            for line in writer.lines[writer.start :]:
                exec(line, scope)
                if way == "one by one":
                    gpu.synchronize()
            return {name: value for name, value in scope.items() if isinstance(value, telegpu.Tensor)}

        program = "\n".join(writer.lines)
        try:
            function = gpu.graph(run, frozen=way == "frozen") if way in ("function", "frozen") else run
            results = function(**given) | given
        except Exception as error:
            error.add_note(program)
            raise
        for name, tensor in results.items():
            assert_array_equal(tensor.numpy(), writer.scope[name], f"{name} of\n{program}", strict=True)


def test_the_last_of_many_writes_to_one_element_stays(gpu):
    indices = np.random.default_rng(1).integers(-7, 7, 100_000)
    expected, actual = np.zeros(7), gpu.zeros(7, "f64")
    expected[indices] = np.arange(len(indices))
    actual[gpu.tensor(indices)] = np.arange(len(indices))
    assert_array_equal(actual.numpy(), expected)


@pytest.mark.parametrize("key", ["i", "i, i * 0", "i * 0, i", "i * 0 + 1, -i - 1"])
def test_a_bad_index_on_the_device_names_its_line(gpu, key):
    x, i = gpu.zeros((3, 3)), gpu.tensor([0, 3])
    for line, name in [(f"\ny = x[{key}]", "y"), (f"\nx[{key}] = 1", "x")]:
        scope = {"x": x.copy(), "i": i}
        exec(compile(line, "/folder/script.py", "exec"), scope)
        with pytest.raises(telegpu.OutOfRangeError, match=r"script\.py:2"):
            scope[name].numpy()


def test_a_part_of_a_large_tensor_is_written_where_it_lies(gpu):
    x = gpu.zeros((4200, 2100)).wait()
    x[5] = 1
    x[:, 7] += 2
    x[-1, ::-2] = x[5, :1050]
    expected = np.zeros(x.shape, np.float32)
    expected[5] = 1
    expected[:, 7] += 2
    expected[-1, ::-2] = expected[5, :1050]
    assert_array_equal(x.numpy(), expected)
