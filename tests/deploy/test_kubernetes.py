"""The manifests, through kustomize and a real API server. It has no nodes, so no pod runs."""

import re
import tomllib

import pytest
import yaml
from programs import DEPLOY, attempt, run, time_to_stop

OVERLAYS = ["base", "cpu"]


def build(overlay):
    return run("kustomize", "build", DEPLOY / "kubernetes" / overlay)


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_kubernetes_takes_it_under_the_restricted_policy(kubectl, overlay):
    run(*kubectl, "apply", "--validate=strict", "--warnings-as-errors", "--filename=-", input=build(overlay))
    # A claim's size cannot be changed, so the next test could not apply its manifests over these.
    run(*kubectl, "--namespace=telegpu", "delete", "statefulset", "telegpu")


def test_it_would_not_take_a_pod_that_may_be_root(kubectl):
    loosened = build("base").replace("runAsNonRoot: true", "runAsNonRoot: false")
    done = attempt(*kubectl, "apply", "--warnings-as-errors", "--filename=-", input=loosened)
    assert done.returncode == 1 and "PodSecurity" in done.stderr, done.stderr


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_its_parts_agree(overlay):
    objects = list(yaml.safe_load_all(build(overlay)))
    servers, proxies = (next(one for one in objects if one["kind"] == kind) for kind in ["StatefulSet", "Deployment"])
    files = {one["metadata"]["name"]: one["data"] for one in objects if one["kind"] == "ConfigMap"}

    def parts(workload):
        pod = workload["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        (text,) = files[pod["volumes"][0]["configMap"]["name"]].values()
        return pod, container, {variable["name"]: variable.get("value") for variable in container["env"]}, text

    pod, container, variables, text = parts(servers)
    config = tomllib.loads(text)
    assert pod["terminationGracePeriodSeconds"] == time_to_stop(config["drain_time"], config["save_time"])
    (claim,) = servers["spec"]["volumeClaimTemplates"]
    (state,) = [mount for mount in container["volumeMounts"] if mount["name"] == claim["metadata"]["name"]]
    assert config["state"].startswith(state["mountPath"])
    has_gpu = "nvidia.com/gpu" in container["resources"]["limits"]
    assert (has_gpu, variables.get("TELEGPU_BACKEND", config["backend"])) == {
        "base": (True, "cuda"),
        "cpu": (False, "cpu"),
    }[overlay]
    assert [f"0.0.0.0:{port['containerPort']}" for port in container["ports"]] == [config["listen"], config["http"]]
    mounts = tuple(mount["mountPath"] for mount in container["volumeMounts"])
    for path in [variables["TELEGPU_CONFIG"], *(config[key] for key in ["users", "tls_cert", "tls_key", "models"])]:
        assert path.startswith(mounts)

    _, _, variables, text = parts(proxies)
    routes = {
        name: variables[key].split(".")[:2]
        for name, key in re.findall(r'^ +server (\S+) "\$\{(\w+)', text, re.MULTILINE)
    }
    pods = [f"{servers['metadata']['name']}-{number}" for number in range(servers["spec"]["replicas"])]
    assert routes == {name: [name, servers["spec"]["serviceName"]] for name in pods}
