"""Builds what users install: the crates, a Debian package and the Python wheel."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from string import Template

ROOT = Path(__file__).resolve().parents[1]
DEBIAN = ROOT / "deploy/debian"
CONFIG = "etc/telegpu/telegpud.toml"
DOCS = "usr/share/doc/telegpu"
FILES = {
    "deploy/systemd/telegpud.service": "lib/systemd/system/telegpud.service",
    "deploy/systemd/sysusers.conf": "usr/lib/sysusers.d/telegpu.conf",
    "deploy/systemd/telegpud.toml": CONFIG,
    "deploy/debian/copyright": f"{DOCS}/copyright",
    "README.md": f"{DOCS}/README.md",
    "CHANGELOG.md": f"{DOCS}/CHANGELOG.md",
}
COMPLETIONS = {
    "bash": "usr/share/bash-completion/completions/telegpu",
    "zsh": "usr/share/zsh/vendor-completions/_telegpu",
    "fish": "usr/share/fish/vendor_completions.d/telegpu.fish",
}


@dataclass
class Build:
    profile: str
    out: Path
    target: Path
    version: str
    crates: list[str]


def run(*command: str | Path, cwd: Path = ROOT) -> str:
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def crates(build: Build) -> None:
    """No registry has them, so a patch file tells cargo where each one's siblings lie."""
    run(
        "cargo",
        "package",
        *(f"--package={name}" for name in build.crates),
        "--locked",
        "--no-verify",
        "--allow-dirty",
        "--quiet",
    )
    folder = build.out / "crates"
    shutil.rmtree(folder, ignore_errors=True)
    (folder / ".cargo").mkdir(parents=True)
    for name in build.crates:
        shutil.copy(build.target / f"package/{name}-{build.version}.crate", folder)
    patches = [f'{name} = {{ path = "{name}-{build.version}" }}\n' for name in build.crates if name != "telegpu"]
    (folder / ".cargo/config.toml").write_text("[patch.crates-io]\n" + "".join(patches))


def deb(build: Build) -> None:
    run("cargo", "build", "--locked", "--bins", "--profile", build.profile)
    binaries = build.target / {"dev": "debug"}.get(build.profile, build.profile)
    with tempfile.TemporaryDirectory() as temporary:
        tree = Path(temporary) / "debian/telegpu"
        lay_out(tree, binaries)
        describe(tree, build.version)
        compression = "-Znone" if build.profile == "dev" else "-Zxz"
        run("dpkg-deb", "--root-owner-group", compression, "--build", tree, build.out)


def lay_out(tree: Path, binaries: Path) -> None:
    def place(path: str) -> Path:
        (tree / path).parent.mkdir(parents=True, exist_ok=True)
        return tree / path

    for name in ["telegpu", "telegpud"]:
        run("install", "--strip", binaries / name, place(f"usr/bin/{name}"))
    for source, path in FILES.items():
        shutil.copyfile(ROOT / source, place(path))
    for folder in ["docs", "examples"]:
        for page in filter(Path.is_file, (ROOT / folder).rglob("*")):
            shutil.copyfile(page, place(f"{DOCS}/{page.relative_to(ROOT)}"))
    for shell, path in COMPLETIONS.items():
        place(path).write_text(run(tree / "usr/bin/telegpu", "completions", shell))
    (tree / "var/lib/telegpu/models").mkdir(parents=True)


def describe(tree: Path, version: str) -> None:
    files = sorted(path.relative_to(tree) for path in tree.rglob("*") if path.is_file())
    control = tree / "DEBIAN"
    control.mkdir()
    # dpkg-shlibdeps expects a source package around it.
    (tree.parent / "control").write_text("Source: telegpu\n")
    libraries = run("dpkg-shlibdeps", "-O", *(tree / "usr/bin").iterdir(), cwd=tree.parents[1])
    name, email = os.environ.get("DEBFULLNAME", "telegpu"), os.environ.get("DEBEMAIL")
    fields = {
        "version": version.replace("-", "~"),
        "architecture": run("dpkg", "--print-architecture").strip(),
        "maintainer": f"{name} <{email}>" if email else name,
        "kibibytes": sum((tree / path).stat().st_size for path in files) // 1024,
        "libraries": libraries.strip().removeprefix("shlibs:Depends="),
    }
    (control / "control").write_text(Template((DEBIAN / "control").read_text()).substitute(fields))
    (control / "conffiles").write_text(f"/{CONFIG}\n")
    (control / "md5sums").write_text(run("md5sum", *files, cwd=tree))
    for script in ["postinst", "prerm", "postrm"]:
        run("install", DEBIAN / script, control)


def wheel(build: Build) -> None:
    run(sys.executable, ROOT / "scripts/build_wheel.py", "--profile", build.profile, "--out", build.out)


def main() -> None:
    makers = {"crates": crates, "deb": deb, "wheel": wheel}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=makers, action="append", help="build only this; may be repeated")
    parser.add_argument("--profile", default="dist", help="cargo's profile (default: dist)")
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="where they go (default: dist)")
    arguments = parser.parse_args()

    os.umask(0o022)
    arguments.out.mkdir(parents=True, exist_ok=True)
    try:
        workspace = json.loads(run("cargo", "metadata", "--no-deps", "--format-version=1"))
        published = [package for package in workspace["packages"] if package["publish"] is None]
        versions = {package["name"]: package["version"] for package in published}
        target = Path(workspace["target_directory"])
        # The wheel is a workspace of its own, and can share what is compiled.
        os.environ["CARGO_TARGET_DIR"] = str(target)
        build = Build(arguments.profile, arguments.out.resolve(), target, versions["telegpu"], sorted(versions))
        for kind in arguments.only or makers:
            makers[kind](build)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}\ndocs/start/install.md lists what the build needs, and --only builds one kind.")
    print(*sorted(build.out.iterdir()), sep="\n")


if __name__ == "__main__":
    main()
