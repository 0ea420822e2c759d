"""The manual's commands for deploying. A folder stands in for the machine's root, and for the container's volume."""

import re
import shutil

from programs import DEPLOY, ROOT, run, substituted

PAGES = "".join((ROOT / page).read_text() for page in ["docs/guides/deploy.md", "docs/internals/contributing.md"])
EXAMPLES = re.findall(r"^```sh\n(.*?)^```", PAGES, re.MULTILINE | re.DOTALL)


def example(words):
    (found,) = [text for text in EXAMPLES if words in text]
    return found


def test_the_unit_is_installed_and_shared(tmp_path):
    (tmp_path / "etc/systemd/system").mkdir(parents=True)
    script = example("sudo install") + example("cd /etc/telegpu")
    owner = f"$(sed -n 's/^telegpu:x:\\([0-9]*\\):.*/\\1/p' {tmp_path}/etc/passwd)"
    places = {"sudo ": "", " /etc/": f" {tmp_path}/etc/", "systemd-sysusers": f"systemd-sysusers --root={tmp_path}"}
    run("bash", "-ec", substituted(script, places | {"chown telegpu": f"chown {owner}"}), cwd=ROOT)
    assert (tmp_path / "etc/systemd/system/telegpud.service").is_file()
    assert (tmp_path / "etc/telegpu/server-key.pem").stat().st_uid != 0


def test_compose_is_set_up(tmp_path):
    shutil.copytree(DEPLOY, tmp_path / "deploy")
    secrets = tmp_path / "secrets"
    secrets.mkdir()
    # No engine runs here, so the image's program runs outside it, and Compose only checks its files.
    places = {"docker compose run --rm ": "", "/secrets": secrets, "docker compose up -d": "docker-compose config"}
    run("bash", "-ec", substituted(example("docker compose"), places), cwd=tmp_path)
    assert {"server.pem", "server-key.pem", "users.toml"} <= {file.name for file in secrets.iterdir()}


def test_kubernetes_gets_the_manifests_and_their_secrets(tmp_path, kubectl):
    shutil.copytree(DEPLOY, tmp_path / "deploy")
    # The cluster has no nodes, so no pod can answer a forwarded port.
    script, _, _ = example("kubectl apply").partition("kubectl -n telegpu port-forward")
    run("bash", "-ec", substituted(script, {"kubectl": " ".join(kubectl)}), cwd=tmp_path)
    servers = run(*kubectl, "-n", "telegpu", "get", "statefulset,deployment", "--output=yaml")
    mounted = set(re.findall(r"secretName: (\S+)", servers))
    assert mounted == {"telegpu-tls", "telegpu-users"}
    run(*kubectl, "-n", "telegpu", "get", "secret", *mounted)


def test_the_baseline_is_moved_on(tmp_path):
    shutil.copytree(ROOT / "proto", tmp_path / "proto")
    (tmp_path / "tests/deploy").mkdir(parents=True)
    run("bash", "-ec", example("buf build"), cwd=tmp_path)
    run("buf", "breaking", "--against", tmp_path / "tests/deploy/telegpu.v1.binpb", cwd=ROOT / "proto")
