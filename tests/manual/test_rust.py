"""The Rust examples compile and run. Those of one page make one program, so each can build on those before it."""

import json
import subprocess

import onnx
import pytest
from conftest import TOKEN_INPUTS, encoder
from pages import DEFAULT_ADDRESS, ROOT, examples_in

PROGRAM = """
#![allow(unused)]
use telegpu_client::*;

#[tokio::main]
async fn main() -> Result<()> {
    let ones = |rows: usize, columns: usize| HostTensor::new([rows, columns], vec![1.0_f32; rows * columns]);
    let gpu = Client::connect("127.0.0.1:7171").await?;
    let ids = HostTensor::new([1, 3], [1_i64, 2, 3])?;
    let mask = HostTensor::new([1, 3], [1_i64, 1, 0])?;
    let types = HostTensor::new([1, 3], [0_i64; 3])?;
    EXAMPLES
    gpu.close().await
}
"""
# The values that a page's examples take for granted.
GIVEN = {
    "docs/guides/rust.md": "let rows = 2; let x = ones(rows, 1024)?; let weight = ones(1024, 1024)?;",
    "docs/guides/graphs.md": """
        let batch = ones(2, 384)?;
        let resident_weight = gpu.upload(&ones(384, 8)?)?;
        let resident_total = gpu.upload(&ones(8, 8)?)?;
        let other = gpu.upload(&ones(384, 8)?)?;
    """,
}


@pytest.fixture(scope="module")
def built():
    """The files of the test suite's build, which a program can link to without compiling anything again."""
    command = ["cargo", "build", "--workspace", "--test=suite", "--examples", "--message-format=json"]
    output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    messages = [message for message in map(json.loads, output.splitlines()) if "filenames" in message]
    return {message["target"]["name"]: message["filenames"][0] for message in messages}


@pytest.mark.parametrize("page", sorted({example.page for example in examples_in("rust")}))
def test_a_pages_examples_run(page, built, server, folder, run):
    examples = "".join(example.text for example in examples_in("rust") if example.page == page)
    program = PROGRAM.replace("EXAMPLES", GIVEN.get(page, "") + examples)
    (folder / "page.rs").write_text(program.replace(DEFAULT_ADDRESS, server))
    onnx.save(encoder(TOKEN_INPUTS[:2]), folder / "model.onnx")
    dependencies = built["tokio"].rpartition("/")[0]
    crates = [f"--extern={name}={built[name]}" for name in ["telegpu_client", "tokio"]]
    run("rustc", "--edition=2024", f"-Ldependency={dependencies}", *crates, "page.rs")
    run("./page")


# The service runs until it is stopped, and tests/deploy/test_service.py runs it.
@pytest.mark.parametrize("name", sorted({path.stem for path in (ROOT / "examples").glob("*.rs")} - {"scoring_service"}))
def test_the_examples_folder_runs(name, built, server, run):
    if ".cu" in (ROOT / "examples" / f"{name}.rs").read_text():
        assert name in built
        pytest.skip("it compiles, but needs a GPU to run")
    run(built[name], server)
