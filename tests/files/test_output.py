"""What the command writes, read back by NumPy, SciPy, pandas and safetensors. And what it tells shells."""

import io
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import scipy.io
from numpy.testing import assert_array_equal

READERS = {
    "npy": lambda content: np.load(io.BytesIO(content)),
    "npz": lambda content: np.load(io.BytesIO(content))["result"],
    "safetensors": lambda content: safetensors.numpy.load(content)["result"],
    "csv": lambda content: np.loadtxt(io.BytesIO(content), delimiter=","),
    "tsv": lambda content: pd.read_csv(io.BytesIO(content), sep="\t", header=None, float_precision="round_trip"),
    "txt": lambda content: np.loadtxt(io.BytesIO(content)),
    "mtx": lambda content: scipy.io.mmread(io.BytesIO(content)),
}


@pytest.mark.parametrize("extension", READERS)
@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", "i1"])
def test_every_format_is_read_back_exactly(cli, extension, dtype):
    matrix = (np.random.default_rng(0).normal(size=(5, 3)) * [30, 1e-3, 5]).astype(dtype)
    if dtype != "i1":
        matrix[4] = np.nan
    np.save("a.npy", matrix)
    np.save("identity.npy", np.eye(3, dtype=dtype))
    cli.run("gemm", "a.npy", "identity.npy", "-o", f"out.{extension}")
    piped = cli.run("gemm", "a.npy", "identity.npy", "-o", "-", "--format", extension)
    for content in [Path(f"out.{extension}").read_bytes(), piped]:
        assert_array_equal(np.array(READERS[extension](content), float), matrix.astype(float))
    assert_array_equal(cli.read(f"out.{extension}", 3), matrix.astype(float))


def test_without_an_output_a_large_result_is_previewed(cli):
    np.save("a.npy", np.arange(100.0)[:, None])
    lines = cli.run("gemm", "a.npy", "a.npy", "--trans-b").decode().splitlines()
    assert (len(lines), lines[-1]) == (8, "0.0 99.0 198.0 ... 9603.0 9702.0 9801.0")
    assert "preview" in cli.messages
    assert len(cli.run("gemm", "a.npy", "a.npy", "--trans-b", "-o", "-").splitlines()) == 100


def test_wrong_calls(cli):
    np.save("a.npy", np.ones((2, 2, 2)))
    cli.run("gemm", "a.npy", "a.npy", "-o", "out.csv", code=2)
    assert "holds a matrix" in cli.messages and not Path("out.csv").exists()
    cli.run("gemm", "-", "-", stdin=b"1", code=2)
    assert "only once" in cli.messages


@pytest.mark.parametrize("way", [[], ["--no-same-host"]])
@pytest.mark.parametrize(
    ("dtype", "order", "extension"), [("f4", "C", "npy"), (">f8", "F", "safetensors"), ("i2", "C", "npy")]
)
def test_large_operands_and_results_go_in_pieces(cli, way, dtype, order, extension):
    random = np.random.default_rng(1)
    a, b = np.array(random.integers(-9, 9, (700_001, 7)), dtype, order=order), random.integers(-9, 9, (7, 9))
    np.save("a.npy", a)
    np.save("b.npy", b)
    cli.run("gemm", "a.npy", "b.npy", "--dtype", "f32", "-o", f"out.{extension}", *way)
    assert_array_equal(READERS[extension](Path(f"out.{extension}").read_bytes()), a @ b)

    a[600_000, 3] = 30_000
    np.save("a.npy", a)
    cli.run("gemm", "a.npy", "b.npy", "--dtype", "i8", "-o", "none.npy", *way, code=1)
    assert "A: i8 cannot hold 3e4" in cli.messages and not list(Path().glob("none*")) + list(Path().glob(".telegpu*"))


@pytest.mark.parametrize(("program", "typed", "expected"), [("telegpu", "ge", "gemm"), ("telegpud", "do", "doctor")])
def test_shells_complete_commands(cli, program, typed, expected):
    for shell, asking in {
        "bash": f"COMP_WORDS=({program} {typed}); COMP_CWORD=1; _{program} {program} {typed} {program}; echo $COMPREPLY",
        "fish": f"complete -C '{program} {typed}'",
    }.items():
        Path("script").write_bytes(cli.run("completions", shell, program=program))
        assert subprocess.check_output([shell, "-c", f"source ./script; {asking}"], text=True).split()[0] == expected
