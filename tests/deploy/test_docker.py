"""The Compose files and the Dockerfile. No engine runs here, so no image is built."""

import json
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from programs import DEPLOY, ROOT, attempt, free_address, run, time_to_stop

DOCKERFILE = (DEPLOY / "docker/Dockerfile").read_text().replace("\\\n", "")


def compose(*files):
    flags = [f"--file={DEPLOY / 'docker' / name}" for name in files]
    config = run("docker-compose", *flags, "config", "--format=json", env={"GRAFANA_PASSWORD": "test"})
    return json.loads(config)["services"]


def instruction(name):
    return re.findall(rf"^{name} (.*)$", DOCKERFILE, re.MULTILINE)[-1]


@pytest.mark.parametrize(
    ("files", "backend"), [(["compose.yaml"], "cuda"), (["compose.yaml", "compose.cpu.yaml"], "cpu")]
)
def test_compose_accepts_it(files, backend):
    server = compose(*files)["telegpud"]
    assert (server["environment"]["TELEGPU_BACKEND"], "nvidia" in str(server)) == (backend, backend == "cuda")
    assert (Path(server["build"]["context"]) / server["build"]["dockerfile"]).is_file()
    settings = server["environment"]
    minutes, seconds = divmod(time_to_stop(settings["TELEGPU_DRAIN_TIME"], settings["TELEGPU_SAVE_TIME"]), 60)
    assert server["stop_grace_period"] == f"{minutes}m{seconds}s"
    assert settings["TELEGPU_STATE"] in [volume["target"] for volume in server["volumes"] if volume["type"] == "volume"]


def test_the_services_find_their_files_and_one_another():
    services = compose("compose.yaml")
    mounted = {volume["target"]: Path(volume["source"]) for one in services.values() for volume in one["volumes"]}

    def read(folder, name):
        return yaml.safe_load((mounted[folder] / name).read_text())

    (job,) = read("/etc/prometheus", "prometheus.yml")["scrape_configs"]
    host, port = job["static_configs"][0]["targets"][0].split(":")
    assert "build" in services[host] and f"TELEGPU_HTTP=0.0.0.0:{port}" in instruction("ENV")
    (source,) = read("/etc/grafana/provisioning", "datasources/prometheus.yaml")["datasources"]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    (provider,) = read("/etc/grafana/provisioning", "dashboards/telegpu.yaml")["providers"]
    assert read(provider["options"]["path"], "telegpu.json")["panels"]


def test_the_build_gets_the_whole_workspace_and_its_rust():
    workspace = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]
    sent = set(re.findall(r"^!(.*)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert {member.split("/")[0] for member in workspace["members"]} <= sent
    assert f"FROM rust:{workspace['package']['rust-version']}-" in DOCKERFILE


def test_the_image_suits_gke_old_drivers_and_blackwell():
    lines = re.findall(r"^ENV (.*)$", DOCKERFILE, re.MULTILINE)
    variables = dict(pair.split("=", 1) for line in lines for pair in shlex.split(line))
    assert "/usr/local/nvidia/lib64" in variables["LD_LIBRARY_PATH"].split(":")
    assert variables["NVIDIA_REQUIRE_CUDA"] == "cuda>=12.0"
    assert "rm -rf /usr/local/cuda*/compat" in instruction("RUN")
    base = re.search(r"nvidia/cuda:([\d.]+)-", instruction("ARG"))[1]
    # CUDA 13 needs driver 580, and an earlier CUDA 12 has a cuBLAS that NVIDIA's note 5807900 applies to.
    assert (12, 9, 2) <= tuple(map(int, base.split("."))) < (13,)


def test_the_images_commands_set_up_serve_and_check_health(tmp_path, programs):
    variables = dict(pair.split("=") for pair in shlex.split(instruction("ENV")))
    variables |= compose("compose.yaml", "compose.cpu.yaml")["telegpud"]["environment"]
    places = {"/secrets": str(tmp_path), "/models": str(tmp_path / "models"), "/state": str(tmp_path / "state")}
    places |= {f"0.0.0.0:{port}": free_address() for port in instruction("EXPOSE").split()}
    variables = {name: re.sub("|".join(places), lambda old: places[old[0]], text) for name, text in variables.items()}
    entry, check = json.loads(instruction("ENTRYPOINT")), json.loads(instruction("HEALTHCHECK").split("CMD")[1])
    (tmp_path / "models").mkdir()

    run(*entry, "cert", "localhost", "--dir", tmp_path, env=variables)
    run(*entry, "user", "add", "ada", "--users", tmp_path / "users.toml", env=variables)
    assert attempt(*check, env=variables).returncode == 1
    server = programs.start(*entry, env=variables, stdout=subprocess.PIPE)
    assert server.stdout.readline() == f"listening on {variables['TELEGPU_LISTEN']}\n"
    assert run(*check, "--timeout=3m", env=variables) == "ready\n"
