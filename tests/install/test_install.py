"""Each way of installing, tried outside the checkout. `.ci/run install` builds the packages, and runs this."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
DIST = TARGET / "ci-dist"
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("TELEGPU_", "GIT_"))}
ENVIRONMENT["CARGO_INCREMENTAL"] = "0"
# The dev profile and the checkout's target folder spare compiling the dependencies again.
QUICKLY = ["--debug", "--target-dir", str(TARGET)]
QUICKLY += [f"--config=profile.dev.package.telegpu-{name}.opt-level=0" for name in ["compiler", "cpu", "graph", "onnx"]]


def run(*command, **options):
    done = subprocess.run(
        command, env=ENVIRONMENT, capture_output=True, text=True, timeout=3600, check=False, **options
    )
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout


def example(page, start):
    """The words of the page's one command that starts so."""
    (line,) = re.findall(rf"^{re.escape(start)}.*", (ROOT / page).read_text(), re.MULTILINE)
    return shlex.split(line, comments=True)


@contextmanager
def serving(binaries, folder):
    command = [binaries / "telegpud", "--backend=cpu", "--listen=127.0.0.1:0"]
    with subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.kill()


def assert_does_the_main_job(binaries, folder):
    assert "GFLOP/s" in run(binaries / "telegpud", "demo", "--backend=cpu", cwd=folder)
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 64, 64)).astype(np.float32)
    np.save(folder / "a.npy", a)
    np.save(folder / "b.npy", b)
    with serving(binaries, folder) as address:
        run(binaries / "telegpu", "--server", address, "gemm", "a.npy", "b.npy", "-o", "c.npy", cwd=folder)
    np.testing.assert_array_equal(np.load(folder / "c.npy"), a @ b)


def test_the_readmes_first_command_does_the_main_job():
    command = example("README.md", "cargo run")
    assert "GFLOP/s" in run(*command, cwd=ROOT)
    assert " ".join(example("README.md", "cargo test")) in (ROOT / ".ci/run").read_text()


def test_cargo_install_from_git(tmp_path):
    git = ["git", f"--git-dir={tmp_path / 'telegpu.git'}", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    run(*git, "init", "--bare")
    run(*git, f"--work-tree={ROOT}", "add", "--all", cwd=ROOT)
    run(*git, f"--work-tree={ROOT}", "commit", "--message", "The working tree", cwd=ROOT)
    url = (tmp_path / "telegpu.git").as_uri()
    command = [
        url if word.startswith("file:") else word
        for word in example("docs/start/install.md", "cargo install --locked --git")
    ]
    # Cargo assumes that a checkout in its home never changes, so it would link what it built from an older commit.
    # All other crates depend on these two, and are built again with them.
    run("cargo", "clean", "--package=telegpu-graph", "--package=telegpu-shm", "--target-dir", TARGET, cwd=ROOT)
    run(*command, "--root", tmp_path, *QUICKLY, cwd=tmp_path)
    assert_does_the_main_job(tmp_path / "bin", tmp_path)


def test_cargo_install_from_the_crates(tmp_path):
    shutil.copytree(DIST / "crates", tmp_path / "dist/crates")
    steps = re.search(
        r"^cd dist/crates\n.*?(?=\n```)", (ROOT / "docs/start/install.md").read_text(), re.MULTILINE | re.DOTALL
    )[0]
    run("sh", "-ec", f'{steps} "$@"', "sh", "--root", tmp_path, *QUICKLY, cwd=tmp_path)
    shutil.rmtree(tmp_path / "dist")
    assert_does_the_main_job(tmp_path / "bin", tmp_path)


def test_the_deb_installs_upgrades_and_leaves(tmp_path):
    root = tmp_path / "root"
    (package,) = DIST.glob("*.deb")
    for folder in ["var/lib/dpkg", "etc"]:
        (root / folder).mkdir(parents=True)
    # Its dependencies are on this machine, and not below that root.
    dpkg = ["dpkg", f"--root={root}", f"--log={root}/log", "--force-depends,script-chrootless,not-root,bad-path"]
    run("apt-get", "install", "--simulate", package)
    run(*dpkg, "--install", package)
    assert_does_the_main_job(root / "usr/bin", tmp_path)
    unit = (root / "lib/systemd/system/telegpud.service").read_text()
    program, _, _, config = re.search(r"^ExecStart=/(.*)", unit, re.MULTILINE)[1].split()
    config = root / config.lstrip("/")
    run(root / program, "check", "--config", config)
    assert re.search(r"^User=(.*)", unit, re.MULTILINE)[1] in re.findall(
        r"^[^:]+", (root / "etc/passwd").read_text(), re.MULTILINE
    )
    offered = run("bash", "-ec", f". {root}/usr/share/bash-completion/completions/telegpu; complete -p telegpu")
    assert "-F _telegpu" in offered

    config.write_text("max_leases = 5\n")
    run(*dpkg, "--install", package)
    run(*dpkg, "--remove", "telegpu")
    assert config.read_text() == "max_leases = 5\n" and not (root / program).exists()
    run(*dpkg, "--purge", "telegpu")
    assert not config.exists()


def test_the_wheel(tmp_path):
    (wheel,) = DIST.glob("*.whl")
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(tmp_path / "venv/bin/pip", "install", wheel)
    assert_does_the_main_job(tmp_path / "venv/bin", tmp_path)
    job = """
import sys, numpy as np, telegpu
a, b = np.random.default_rng(0).integers(-9, 9, (2, 64, 64)).astype(np.float32)
with telegpu.connect(sys.argv[1]) as gpu:
    np.testing.assert_array_equal(gpu.gemm(a, b), a @ b)
"""
    with serving(tmp_path / "venv/bin", tmp_path) as address:
        run(tmp_path / "venv/bin/python", "-c", job, address, cwd=tmp_path)
