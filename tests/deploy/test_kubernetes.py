"""The manifests, through kustomize and a real API server. It has no nodes, so no pod runs."""

import re
import secrets
import subprocess
import tomllib

import pytest
import yaml
from programs import DEPLOY, Programs, attempt, eventually, free_address, port_of, run

OVERLAYS = ["base", "cpu"]


def build(overlay):
    return run("kustomize", "build", DEPLOY / "kubernetes" / overlay)


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder, programs, token = tmp_path_factory.mktemp("cluster"), Programs(), secrets.token_hex()
    store, peers, api = f"http://{free_address()}", f"http://{free_address()}", free_address()
    run("telegpud", "cert", "127.0.0.1", cwd=folder)
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    etcd = f"""etcd --listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls={peers}
        --initial-advertise-peer-urls={peers} --initial-cluster=default={peers} --unsafe-no-fsync --log-level=error"""
    server = f"""kube-apiserver --etcd-servers={store} --bind-address=127.0.0.1 --secure-port={port_of(api)}
        --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=192.0.2.0/24
        --tls-cert-file=server.pem --tls-private-key-file=server-key.pem --token-auth-file=tokens
        --service-account-key-file=server.pem --service-account-signing-key-file=server-key.pem
        --service-account-issuer=https://{api}"""
    client = f"""kubectl --kubeconfig=/dev/null --cache-dir={folder} --server=https://{api} --token={token}
        --certificate-authority={folder}/ca.pem""".split()
    try:
        programs.start(*etcd.split(), cwd=folder)
        programs.start(*server.split(), cwd=folder, stdout=subprocess.DEVNULL)
        eventually("the API server is ready", lambda: attempt(*client, "get", "--raw=/readyz").returncode == 0)
        yield client
    finally:
        programs.stop()


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_kubernetes_takes_it_under_the_restricted_policy(kubectl, overlay):
    run(*kubectl, "apply", "--validate=strict", "--warnings-as-errors", "--filename=-", input=build(overlay))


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
    assert pod["terminationGracePeriodSeconds"] == int(config["drain_time"].removesuffix("s")) + 15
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
