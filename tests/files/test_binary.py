"""NumPy, safetensors and Matrix Market files as their own tools write them, and files that must be refused."""

import gzip
import io
import pickle
import struct
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import scipy.io
import scipy.sparse
from numpy.testing import assert_array_equal

M = np.array([[1.0, 2, 3], [4, 0, 6]])
TYPES = ["?", "i1", "u1", "<i2", ">i2", ">u2", "i4", "u4", ">i8", "u8", "f2", ">f2", "f4", ">f4", "f8", ">f8"]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("order", "version"), [("C", 1), ("F", 2), ("F", 3)])
def test_npy_of_any_type_order_and_version(cli, dtype, order, version):
    array = np.array(M, dtype, order=order)
    with open("a.npy", "wb") as file:
        np.lib.format.write_array(file, array, (version, 0))
    assert_array_equal(cli.read("a.npy", 3), array)


@pytest.mark.parametrize("left", ["?", "i1", "u1", "i2", "u2", "i4", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("right", ["f2", "f4"])
def test_two_types_are_promoted_as_numpy_does(cli, left, right):
    np.save("a.npy", M.astype(left))
    assert cli.read("a.npy", 3, dtype=right).dtype == np.result_type(left, right)
    assert ("computing in" in cli.messages) == (left != right)


def test_vectors_scalars_batches_and_empty_arrays(cli):
    for array in [M[0], np.zeros((0, 3)), np.asfortranarray(np.arange(24.0).reshape(2, 4, 3))]:
        np.save("a.npy", array)
        assert_array_equal(cli.read("a.npy", 3), array, strict=True)
    np.save("c.npy", 0.5)
    assert_array_equal(cli.read("a.npy", 3, "-c", "c.npy"), array + 0.5)


@pytest.mark.parametrize(("kind", "name"), [("bfloat16", "bf16"), ("float8_e4m3fn", "f8e4m3")])
def test_types_that_numpy_saves_as_bytes_need_their_name(cli, kind, name):
    np.save("a.npy", M.astype(getattr(ml_dtypes, kind)))
    assert "--dtype" in cli.refusal("a.npy")
    Path("graph.json").write_text(
        f'{{"version": 1, "inputs": [{{"name": "x", "dtype": "{name}", "shape": [2, 3]}}], "outputs": ["x"], "nodes": []}}'
    )
    cli.run("graph", "run", "graph.json", "--in", "x=a.npy", "-o", "x.npy")
    assert_array_equal(np.load("x.npy"), M)


@pytest.mark.filterwarnings("ignore:Reading `.npy`")
@pytest.mark.parametrize(
    ("descr", "shape"), [("<f4", "2L, 3L"), ("=f4", "2, 3"), ("f4", "2,3,"), ("|i1", "2L,3L"), ("float64", "2, 3")]
)
def test_npy_headers_from_python_2_and_other_writers(cli, descr, shape):
    header = f"{{'descr': '{descr}', 'fortran_order': False, 'shape': ({shape}), }}\n".encode()
    Path("a.npy").write_bytes(
        b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + M.astype(descr).tobytes()
    )
    assert_array_equal(cli.read("a.npy", 3), np.load("a.npy"))


def test_a_tensor_beside_others_of_unknown_types(cli):
    header = (
        b'{"odd":{"dtype":"F8_E4M3FNUZ","shape":[2],"data_offsets":[0,2]},'
        b'"a":{"dtype":"F64","shape":[2,3],"data_offsets":[2,50]}}'
    )
    Path("w.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(2) + M.tobytes())
    np.savez("w.npz", odd=M * 1j, names=["x", "y"], objects=np.array([{}], object), a=M)
    for name, kind in [("w.safetensors", "F8_E4M3FNUZ"), ("w.npz", "<c16")]:
        assert_array_equal(cli.read(f"{name}:a", 3), M)
        assert kind in cli.refusal(f"{name}:odd")


def test_e5m2_is_told_by_its_header(cli):
    np.save("a.npy", M.astype(ml_dtypes.float8_e5m2))
    assert_array_equal(cli.read("a.npy", 3, "--dtype", "f8e4m3"), M)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(cli, save):
    save("one.npz", M)
    save("several.npz", **{"layer.0/weight.npy": np.asfortranarray(M), "bias": -M})
    assert_array_equal(cli.read("one.npz", 3), M)
    assert_array_equal(cli.read("several.npz:layer.0/weight.npy", 3), M)
    assert_array_equal(cli.read("/dev/stdin:bias", 3, stdin=Path("several.npz").read_bytes()), -M)
    assert '"bias", "layer.0/weight.npy"' in cli.refusal("several.npz")


def test_safetensors_and_pickles_from_pytorch(cli):
    import safetensors.torch
    import torch

    kinds = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "uint8", "int16", "float32"]
    weights = {kind: torch.tensor(M).to(getattr(torch, kind)) for kind in kinds}
    safetensors.torch.save_file(weights, "model.safetensors", metadata={"format": "pt"})
    for kind in kinds:
        assert_array_equal(cli.read(f"model.safetensors:{kind}", 3), M)
    for is_zip in [True, False]:
        torch.save(weights, "model.pt", _use_new_zipfile_serialization=is_zip)
        assert "safetensors.torch.save_file" in cli.refusal("model.pt")


def test_one_unaligned_tensor_of_a_file_larger_than_memory(cli):
    huge = (1 << 40) + 1
    header = (
        f'{{"huge":{{"dtype":"U8","shape":[{huge}],"data_offsets":[0,{huge}]}},'
        f'"small":{{"dtype":"F64","shape":[2,3],"data_offsets":[{huge},{huge + 48}]}}}}'
    )
    with open("sparse.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(header)) + header.encode())
        file.seek(huge, 1)
        file.write(M.tobytes())
    assert_array_equal(cli.read("sparse.safetensors:small", 3), M)


SQUARE = np.array([[0.0, 2, 0], [3, 5, 0], [7, 1, 4]])


@pytest.mark.parametrize("layout", [np.array, scipy.sparse.coo_array])
@pytest.mark.parametrize("dtype", [float, int])
@pytest.mark.parametrize(
    ("matrix", "symmetry"),
    [(M / 1, "general"), (SQUARE + SQUARE.T, "symmetric"), (SQUARE - SQUARE.T, "skew-symmetric")],
)
def test_matrix_market(cli, layout, dtype, matrix, symmetry):
    scipy.io.mmwrite("a.mtx", layout(matrix.astype(dtype)), comment="two\nlines", symmetry=symmetry)
    text = Path("a.mtx").read_bytes()
    assert symmetry.encode() in text
    for form in [text, text.upper(), text.lower().replace(b"\n", b"\r\n\r\n"), gzip.compress(text)]:
        assert_array_equal(cli.read("-", 3, stdin=form), matrix)


def test_matrix_market_patterns_and_repeated_entries(cli):
    scipy.io.mmwrite("a.mtx", scipy.sparse.coo_array(M), field="pattern")
    assert_array_equal(cli.read("a.mtx", 3), M != 0)
    scipy.io.mmwrite("a.mtx", scipy.sparse.coo_array(([1.5, 2], ([0, 0], [1, 1])), shape=(1, 3)))
    assert_array_equal(cli.read("a.mtx", 3), [[0, 3.5, 0]])


def saved(save, *arguments, **keywords):
    file = io.BytesIO()
    save(file, *arguments, **keywords)
    return file.getvalue()


def market(kind, body):
    return f"%%MatrixMarket matrix {kind}\n{body}".encode()


REFUSED = {
    "cut short: it has 40 of 48": saved(np.save, M)[:-8],
    "cut short: it has 12 of 4294967307": b"\x93NUMPY\x02\x00\xff\xff\xff\xff",
    "cut short: it has 47 of 48": safetensors.numpy.save({"a": M})[:-1],
    "archive is damaged": saved(np.savez, M)[:-30],
    "damaged or cut short": gzip.compress(saved(np.save, M))[:-9],
    "checksum": saved(np.savez, M).replace(M.tobytes(), (-M).tobytes()),
    "Python objects": saved(np.save, np.array([{}, 1], object)),
    "records": saved(np.save, np.zeros(2, "f4,i4")),
    f"round the integer {2**63 + 1}": saved(np.save, np.full((2, 3), 2**63 + 1, "u8")),
    "follow its first array": saved(np.save, M) * 2,
    "or its header is damaged": b"\x93NUMPY\x01\x00\x00\x10" + b"(" * 4096,
    "holds no tensor": saved(np.savez),
    "pickle": pickle.dumps(M),
    "scipy.io.loadmat": saved(scipy.io.savemat, {"a": M}),
    "scipy.io.mmwrite": saved(scipy.sparse.save_npz, scipy.sparse.csr_array(M)),
    "save the sheet as CSV": saved(pd.DataFrame(M).to_excel),
    '"complex" values': saved(scipy.io.mmwrite, M * 1j),
    "promises 10000000000 entries": market("array real general", "100000 100000\n1\n"),
    "--max-unpacked": market("coordinate real general", "1000000 1000000 1\n1 1 1\n"),
    "line 3 must start with a row from 1 to 2": market("coordinate real general", "2 3 1\n0 1 1\n"),
    "both triangles": market("coordinate real symmetric", "3 3 2\n1 2 1\n2 1 1\n"),
    "is not one entry": market("coordinate integer general", "3 3 1\n1 2 1.5\n"),
    "this is no .npy": bytes(range(256)),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_refusal_names_its_cause(cli, words):
    Path("a.npy").write_bytes(REFUSED[words])
    assert words in cli.refusal("a.npy")


def test_an_archive_may_not_unpack_past_the_limit(cli):
    zeros = np.zeros((100_000, 3))
    np.savez_compressed("a.npz", zeros)
    Path("a.gz").write_bytes(gzip.compress(saved(np.save, zeros)))
    for name in ["a.npz", "a.gz"]:
        assert "more than 1.0 MiB" in cli.refusal(name, "--max-unpacked", "1MiB")
        assert cli.read(name, 3, "--max-unpacked", "3MiB").shape == zeros.shape
    size = zipfile.ZipFile("a.npz").filelist[0].file_size
    Path("liar.npz").write_bytes(Path("a.npz").read_bytes().replace(struct.pack("<I", size), struct.pack("<I", 200)))
    assert "damaged" in cli.refusal("liar.npz", "--max-unpacked", "1MiB")
