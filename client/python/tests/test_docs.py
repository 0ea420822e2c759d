"""Each Python example of the manual runs, after the page's first."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PAGES = {
    page: re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    for page in ("README.md", "docs/start/lab.md", "docs/guides/python.md")
}
EXAMPLES = [
    pytest.param(blocks[0] * bool(at) + block, id=f"{page}-{at}", marks=[pytest.mark.cuda] * ("Kernel" in block))
    for page, blocks in PAGES.items()
    for at, block in enumerate(blocks)
    # tests/manual runs the README's call through Triton's client.
    if "tritonclient" not in block
]


def test_each_page_has_examples():
    assert all(PAGES.values())


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code, server, monkeypatch, tmp_path):
    if "import torch" in code:
        pytest.importorskip("onnxscript")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TELEGPU_SERVER", server.address)
    monkeypatch.setenv("TELEGPU_TOKEN", server.token)
    exec(code, names := {})  # noqa: S102
    names["gpu"].close()
