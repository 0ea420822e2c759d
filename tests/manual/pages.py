"""The examples in the README, the changelog and the manual."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BINARIES = Path(os.environ.get("TELEGPU_BIN_DIR", ROOT / "target" / "debug"))
# The examples name the default address, and a test's server listens on a free port.
DEFAULT_ADDRESS = "127.0.0.1:7171"


@dataclass(frozen=True)
class Example:
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


def examples_of(path):
    text = path.read_text()
    for block in re.finditer(r"^ *```(\w*)\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL):
        line = text.count("\n", 0, block.start()) + 1
        yield Example(str(path.relative_to(ROOT)), line, block[1], block[2])


PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLES = [example for page in PAGES for example in examples_of(page)]

# These examples have tests of their own, most of them in another stage of .ci/run. Each entry gives the page, words
# of the example, and the file that runs it.
RUN_ELSEWHERE = [
    ("README.md", "cargo test --workspace", "tests/install/test_install.py"),
    ("README.md", "import telegpu", "client/python/tests/test_docs.py"),
    ("README.md", "telegpud --models", "tests/manual/test_readme.py"),
    ("README.md", "tritonclient", "tests/manual/test_readme.py"),
    ("docs/start/install.md", "cargo install", "tests/install/test_install.py"),
    ("docs/start/install.md", "scripts/package.py", "tests/install/test_install.py"),
    ("docs/start/install.md", "apt install", "tests/install/test_install.py"),
    ("docs/start/install.md", "pip install dist", "tests/install/test_install.py"),
    ("docs/guides/deploy.md", "add server", "tests/deploy/pool.py"),
    ("docs/guides/deploy.md", "sudo ", "tests/deploy/test_manual.py"),
    ("docs/guides/deploy.md", "docker compose", "tests/deploy/test_manual.py"),
    ("docs/guides/deploy.md", "kubectl", "tests/deploy/test_manual.py"),
    ("docs/internals/contributing.md", "buf build", "tests/deploy/test_manual.py"),
    ("docs/reference/protocol.md", "grpcurl", "tests/deploy/test_protocol.py"),
    ("docs/reference/protocol.md", "client.py", "tests/protocol/test_clients.py"),
    ("docs/reference/protocol.md", "client.mjs", "tests/protocol/test_clients.py"),
    ("docs/guides/serving.md", "perf_analyzer", "tests/onnx/test_serving.py"),
    ("docs/start/inference.md", "hf download", "tests/text/test_quick_start.py"),
    ("docs/start/inference.md", "curl", "tests/text/test_quick_start.py"),
    ("docs/start/inference.md", "precision", "tests/text/test_quick_start.py"),
    ("docs/start/inference.md", "OpenAI", "tests/text/test_quick_start.py"),
    ("docs/guides/text.md", "telegpu embed", "tests/text/test_quick_start.py"),
    ("docs/guides/text.md", "langchain", "tests/text/test_quick_start.py"),
    ("docs/reference/http.md", "curl", "tests/text/test_quick_start.py"),
    ("docs/guides/models.md", "torch.onnx.export", "tests/onnx/test_exports.py"),
    ("docs/start/training.md", "loss", "tests/training/test_examples.py"),
    ("docs/guides/training.md", "loss", "tests/training/test_examples.py"),
    ("docs/start/lab.md", "import telegpu", "client/python/tests/test_docs.py"),
]


def runs_elsewhere(example):
    if (example.page, example.language) == ("docs/guides/python.md", "python"):
        return True
    return any(example.page == page and words in example.text for page, words, _ in RUN_ELSEWHERE)


def examples_in(language):
    return [example for example in EXAMPLES if example.language == language and not runs_elsewhere(example)]
