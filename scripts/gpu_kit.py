"""Fill gpu-kit/ with all that scripts/gpu_check.sh needs on a machine without Rust or a network."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
KIT = ROOT / "gpu-kit"
BUILDS = [
    ["build", "--release", "--bins", "--bench=targets", "--bench=hop", "--bench=planning"],
    # These only drive the binaries, so they need not wait for an optimised build.
    ["build", "--workspace", "--examples", "--test=suite"],
]


def copy_executables(arguments: list[str]) -> None:
    command = ["cargo", *arguments, "--message-format=json-render-diagnostics"]
    build = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    for message in map(json.loads, build.stdout.splitlines()):
        if message.get("executable"):
            subprocess.run(["strip", "-o", KIT / message["target"]["name"], message["executable"]], check=True)


def install_python_package() -> None:
    """Without the binaries, which the kit has already. It is built for Python 3.11 and all later ones."""
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--upgrade", "--target", KIT / "python"]
    environment = {"CARGO_TARGET_DIR": str(ROOT / "target"), **os.environ}
    subprocess.run([*map(str, pip), ROOT / "client" / "python"], env=environment, check=True)


def main() -> None:
    KIT.mkdir(exist_ok=True)
    # The test build makes binaries too, which the optimised ones then replace.
    for arguments in reversed(BUILDS):
        copy_executables(arguments)
    install_python_package()
    scripts = ROOT / "scripts"
    subprocess.run([sys.executable, scripts / "mask_driver.py", "list", KIT / "cuda-12.0.txt"], check=True)
    if not (KIT / "minilm").exists():
        subprocess.run([sys.executable, scripts / "minilm.py", "cut", KIT], check=True)


if __name__ == "__main__":
    main()
