"""Pack gpu-kit.tar.xz with all that scripts/gpu_check.sh needs on a machine without Rust or a network."""

import argparse
import json
import lzma
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ARCHIVE = ROOT / "gpu-kit.tar.xz"
LIMIT_MIB = 40
# The programs share much of their code, which only a large dictionary finds.
COMPRESSION = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 2, "dict_size": 64 << 20}]


def copy_executables(kit: Path, *arguments: str) -> None:
    command = ["cargo", *arguments, "--message-format=json-render-diagnostics"]
    build = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    for message in map(json.loads, build.stdout.splitlines()):
        if message.get("executable"):
            subprocess.run(["strip", "-o", kit / message["target"]["name"], message["executable"]], check=True)


def install_python_package(kit: Path, profile: str) -> None:
    """It is built for Python 3.11 and all later ones, and without the binaries, which the kit has already."""
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", str(kit / "python")]
    environment = {"CARGO_TARGET_DIR": str(ROOT / "target"), **os.environ}
    environment["MATURIN_PEP517_ARGS"] = f"--profile {profile}"
    subprocess.run([*pip, str(ROOT / "client" / "python")], env=environment, check=True)


def fill(kit: Path, profile: str) -> None:
    # The tests and the examples only drive the binaries, so they need not wait for an optimised build.
    copy_executables(kit, "build", "--workspace", "--examples", "--test=suite")
    # That build makes the binaries too, which these replace.
    copy_executables(kit, "build", "--workspace", "--profile", profile, "--bins", "--bench=*")
    install_python_package(kit, profile)
    scripts = ROOT / "scripts"
    subprocess.run([sys.executable, scripts / "mask_driver.py", "list", kit / "cuda-12.0.txt"], check=True)
    subprocess.run([sys.executable, scripts / "minilm.py", "cut", kit], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--profile",
        default="dist",
        help="cargo's profile (default: dist). `release` and `dev` build sooner, and do for all but the benchmarks",
    )
    profile = parser.parse_args().profile
    with tempfile.TemporaryDirectory() as folder:
        fill(Path(folder), profile)
        with lzma.open(ARCHIVE, "wb", filters=COMPRESSION) as file, tarfile.open(mode="w", fileobj=file) as archive:
            archive.add(folder, "gpu-kit")
    size = ARCHIVE.stat().st_size / 2**20
    print(f"{ARCHIVE.name} has {size:.1f} MiB")
    if size > LIMIT_MIB:
        sys.exit(f"error: that is over its limit of {LIMIT_MIB} MiB; leave something out")


if __name__ == "__main__":
    main()
