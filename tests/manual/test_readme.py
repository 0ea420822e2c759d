"""The README's served model starts and answers, as the page has it."""

import subprocess

import onnx
from pages import DEFAULT_ADDRESS, EXAMPLES

CLASSIFIER = """
    <ir_version: 8, opset_import: ["": 17]>
    classifier (float[batch, 4] x) => (float[batch, 4] y) { y = Softmax(x) }
"""


def example(words):
    (found,) = [example for example in EXAMPLES if example.page == "README.md" and words in example.text]
    return found.text


def test_a_triton_client_calls_the_served_model(folder, home, run):
    onnx.save(onnx.parser.parse_model(CLASSIFIER), folder / "classifier.onnx")
    set_up, serve = example("telegpud --models").splitlines()
    run("bash", "-ec", set_up)
    environment = home | {"TELEGPU_LISTEN": "127.0.0.1:0"}
    with subprocess.Popen(serve.split(), cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]
            exec(example("tritonclient").replace(DEFAULT_ADDRESS, address), names := {})  # noqa: S102
        finally:
            server.terminate()
    assert names["y"].tolist() == [[0.25] * 4]
