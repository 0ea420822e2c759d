"""The dashboard and the alerts, against a real Prometheus that scrapes a real server."""

import json
import math
import re
import shutil
from pathlib import Path
from urllib.parse import urlencode

import yaml
from programs import DEPLOY, ROOT, eventually, free_address, get, run, substituted

DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/telegpu.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
RULES = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
ALERT_TESTS = Path(__file__).with_name("alerts_test.yml")
GRAFANAS_VARIABLES = {"$instance": ".+", "$__rate_interval": "1m", "$__range": "1h"}
TELEMETRY = "telegpu_gpu_"


def metrics_in(text):
    return set(re.findall(r"\btelegpu_\w+", text))


def test_promtool_fires_each_alert():
    run("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    run("promtool", "test", "rules", ALERT_TESTS)
    cases = [case for test in yaml.safe_load(ALERT_TESTS.read_text())["tests"] for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if case["exp_alerts"]} == {rule["alert"] for rule in RULES}


def test_the_telemetry_is_named_as_the_server_names_it():
    source = (ROOT / "server/src/doctor/service.rs").read_text()
    used = {name for name in metrics_in(str([QUERIES, RULES])) if name.startswith(TELEMETRY)}
    assert used and used <= metrics_in(source)


def test_compose_asks_for_the_users_series_and_does_not_publish_their_port():
    server = yaml.safe_load((DEPLOY / "docker/compose.yaml").read_text())["services"]["telegpud"]
    assert (server["environment"]["TELEGPU_USER_METRICS"], server["ports"]) == ("true", ["7171:7171"])
    assert not [name for name in metrics_in(str(RULES)) if name.startswith("telegpu_user_")]


def test_every_query_returns_data(lab, programs):
    server, address = lab.server("telegpu-0"), free_address()
    config = lab.folder / "prometheus.yml"
    config.write_text(substituted((DEPLOY / "prometheus/prometheus.yml").read_text(), {"telegpud:7172": server.http}))
    shutil.copy(DEPLOY / "prometheus/alerts.yml", lab.folder)
    programs.start("prometheus", f"--config.file={config}", f"--web.listen-address={address}", cwd=lab.folder)
    for workload in [("gemm", "--shape=32"), ("upload", "--size=5MiB"), ("model", "twice")]:
        lab.bench(server.address, *workload, "--rate=5")
    assert lab.telegpu(server.address, "lease", "end", "99").returncode == 1
    eventually("Prometheus is ready", lambda: get(address, "/-/ready"))

    def values(query):
        lab.assert_infers_over_http(server.address)
        for name, value in GRAFANAS_VARIABLES.items():
            query = query.replace(name, value)
        answer = get(address, "/api/v1/query?" + urlencode({"query": query}))
        assert answer, f"Prometheus refuses {query}"
        found = [float(series["value"][1]) for series in json.loads(answer)["data"]["result"]]
        return [value for value in found if math.isfinite(value)]

    for query in [*QUERIES, *metrics_in(str(RULES))]:
        eventually(f"{query} has data", lambda query=query: values(query) or TELEMETRY in query)
    (group,) = json.loads(get(address, "/api/v1/rules"))["data"]["groups"]
    assert [rule["name"] for rule in group["rules"] if rule["health"] != "err"] == [rule["alert"] for rule in RULES]
    assert not values("ALERTS")
