"""Servers with the shipped config, a user, a certificate and a model; and their callers."""

import base64
import http.client
import json
import signal
import ssl
import subprocess
from contextlib import closing

import numpy as np
import onnx
from programs import DEADLINE, DEPLOY, attempt, metric, run, substituted

MODEL = """
<ir_version: 8, opset_import: ["": 17]>
twice (float[batch, 4] x) => (float[batch, 4] y) { y = Add(x, x) }
"""


class Server:
    def __init__(self, lab, name, address, http, variables):
        config = lab.folder / f"{name}.toml"
        places = {
            "0.0.0.0:7171": address,
            "0.0.0.0:7172": http,
            "/secrets/users": lab.folder,
            "/secrets/tls": lab.folder,
            '"/models"': '"models"',
            # A test that wants leases to outlive their server names a folder in TELEGPU_STATE.
            'state = "/state/telegpu"': "",
        }
        config.write_text(substituted((DEPLOY / "kubernetes/base/telegpud.toml").read_text(), places))
        # On a loaded machine, a test's steps could outlast the shipped drain_time.
        settings = {"TELEGPU_CONFIG": str(config), "TELEGPU_BACKEND": "cpu", "TELEGPU_DRAIN_TIME": "10m"}
        # The dashboard has panels for users.
        settings["TELEGPU_USER_METRICS"] = "true"
        self.name = name
        self.process = lab.programs.start(
            "telegpud", "--server-name", name, env=settings | variables, stdout=subprocess.PIPE
        )
        self.address, self.http = (self.process.stdout.readline().split()[-1] for _ in range(2))

    def metric(self, series):
        return metric(self.http, f"telegpu_{series}")

    def calls(self, method):
        return self.metric(f'calls_total{{method="{method}",code="Ok"}}')


class Bench:
    """It runs until it is stopped."""

    def __init__(self, lab, address, *workload):
        self.process = lab.programs.start(
            *("telegpu", "bench", *workload, "--duration=1h", "--warmup=0s", "--json"),
            env=lab.login(address),
            stdout=subprocess.PIPE,
        )

    def report(self):
        return json.loads(self.process.communicate(timeout=DEADLINE)[0])

    def assert_undisturbed(self, may_shed=False):
        assert self.process.poll() is None, self.report()["failures"]
        self.process.send_signal(signal.SIGINT)
        report = self.report()
        # A stop waits only a second for the last answers.
        report["errors_by_reason"].pop("UNANSWERED", None)
        assert (report["errors_by_reason"], report["check"]["wrong"]) == ({}, 0)
        assert may_shed or report["shed"] == 0
        assert report["succeeded"] > 0
        return report


class Lab:
    def __init__(self, folder, programs):
        self.folder, self.programs = folder, programs
        run("telegpud", "cert", "gpu.example", "127.0.0.1", cwd=folder)
        self.token = run(
            *["telegpud", "user", "add", "ada", "--users", "users.toml", "--memory", "8GiB", "--admin"], cwd=folder
        ).strip()
        (folder / "models").mkdir()
        onnx.save(onnx.parser.parse_model(MODEL), folder / "models/twice.onnx")
        np.save(folder / "a.npy", np.float32([[1, 2], [3, 4]]))

    def server(self, name, address="127.0.0.1:0", http="127.0.0.1:0", **variables):
        return Server(self, name, address, http, variables)

    def login(self, address):
        return {
            "TELEGPU_SERVER": f"https://{address}",
            "TELEGPU_TOKEN": self.token,
            "TELEGPU_CA": str(self.folder / "ca.pem"),
            # Shared memory would lead past a proxy on this machine.
            "TELEGPU_NO_SAME_HOST": "1",
        }

    def telegpu(self, address, *arguments, **variables):
        return attempt("telegpu", *arguments, env=self.login(address) | variables, cwd=self.folder)

    def bench(self, address, *workload):
        return Bench(self, address, *workload)

    def post(self, address, path, body):
        """Sends JSON over HTTP/1.1, and gives the status with the reply."""
        context = ssl.create_default_context(cafile=self.folder / "ca.pem")
        with closing(http.client.HTTPSConnection(address, context=context, timeout=DEADLINE)) as connection:
            connection.request("POST", path, json.dumps(body), {"Authorization": f"Bearer {self.token}"})
            reply = connection.getresponse()
            return reply.status, json.loads(reply.read() or "null")

    def assert_infers_over_http(self, address):
        x = {"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}
        status, reply = self.post(address, "/v2/models/twice/infer", {"inputs": [x]})
        assert status == 200 and reply["outputs"][0]["data"] == [2, 4, 6, 8], reply

    def grpcurl(self, address, method, request, *headers):
        flags = [f"-H={header}" for header in (f"authorization: Bearer {self.token}", *headers)]
        return attempt(
            *("grpcurl", "-cacert", self.folder / "ca.pem", *flags, "-d", json.dumps(request)),
            *(address, method),
        )

    def assert_multiplies_without_a_lease(self, address):
        def matrix(shape, *values):
            data = base64.b64encode(np.float32(values).tobytes()).decode()
            return {"inline_tensor": {"dtype": "DATA_TYPE_F32", "shape": shape, "data": data}}

        done = self.grpcurl(
            address, "telegpu.v1.GemmService/Gemm", {"a": matrix([1, 2], 2, 3), "b": matrix([2, 1], 5, 7)}
        )
        assert done.returncode == 0, done.stderr
        assert base64.b64decode(json.loads(done.stdout)["result"]["data"]) == np.float32(31).tobytes()
