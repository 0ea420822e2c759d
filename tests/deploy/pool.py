"""Up to three servers behind the shipped haproxy.cfg."""

import re
import shutil
import signal
import socket
import sys
from types import SimpleNamespace

from programs import DEPLOY, ROOT, eventually, free_address, metric, port_of, run, substituted

# Large enough for several stripes, each on a connection of its own.
STRIPED_UPLOADS = ("upload", "--size=24MiB", "--rate=1", "--depth=1")


class Pool:
    def __init__(self, lab, count=3, has_state=False):
        self.lab, self.address, self.http = lab, free_address(), free_address()
        self.has_state = has_state
        self.servers = [
            self.start_server(f"telegpu-{number}", free_address(), free_address()) for number in range(count)
        ]
        self.config = shutil.copy(DEPLOY / "haproxy/haproxy.cfg", lab.folder)
        shutil.copy(lab.folder / "server.pem", lab.folder / "proxy.pem")
        shutil.copy(lab.folder / "server-key.pem", lab.folder / "proxy.pem.key")
        self.variables = {"PROXY_LISTEN": self.address, "PROXY_HTTP": self.http, "PROXY_SECRETS": str(lab.folder)}
        self.variables["PROXY_SOCKET"] = str(lab.folder / "admin")
        for number, server in enumerate(self.servers):
            self.variables |= {f"SERVER_{number}": server.address, f"SERVER_{number}_HTTP": port_of(server.http)}
        for number in range(count, 3):
            self.variables |= {f"SERVER_{number}": free_address(), f"SERVER_{number}_HTTP": port_of(free_address())}
        run("haproxy", "-c", "-dW", "-f", self.config, env=self.variables)
        self.start_proxy()

    def start_server(self, name, address, http):
        variables = {"TELEGPU_STATE": str(self.lab.folder / name)} if self.has_state else {}
        return self.lab.server(name, address, http, **variables)

    def start_proxy(self):
        self.proxy = self.lab.programs.start("haproxy", "-W", "-f", self.config, env=self.variables, stdout=sys.stderr)
        for server in self.servers:
            self.wait_until(server, "UP")
        for number in range(len(self.servers), 3):
            self.wait_until(SimpleNamespace(name=f"telegpu-{number}"), "DOWN")

    def wait_until(self, server, state):
        series = f'haproxy_server_status{{proxy="servers",server="{server.name}",state="{state}"}}'
        eventually(f"the proxy has {server.name} as {state}", lambda: metric(self.http, series))

    def add(self, name):
        """With the manual's commands for the proxy's socket."""
        server = self.lab.server(name)
        commands = re.search(r'"(add server .*?)"', (ROOT / "docs/guides/deploy.md").read_text(), re.DOTALL)[1]
        places = {"telegpu-3": name, "10.0.0.8:7171": server.address, "port 7172": f"port {port_of(server.http)}"}
        commands = substituted(commands.replace("\\\n", ""), places | {"/etc/haproxy/telegpu": self.lab.folder})
        with socket.socket(socket.AF_UNIX) as admin:
            admin.connect(self.variables["PROXY_SOCKET"])
            admin.sendall(f"{commands}\n".encode())
            assert admin.makefile().read().strip() == "New server registered."
        self.wait_until(server, "UP")
        return server

    def reload_with(self, name):
        """The new line goes first, so that the other servers change places."""
        server, config = self.lab.server(name), self.lab.folder / "haproxy.cfg"
        first, line = "    server telegpu-0", f"    server {name} {server.address} port {port_of(server.http)}\n"
        config.write_text(substituted(config.read_text(), {first: line + first}))
        self.proxy.send_signal(signal.SIGUSR2)
        self.wait_until(server, "UP")
        return server

    def occupy(self, *workload):
        """A bench with a lease on each server, as the proxy takes them in turn."""

        def one_more():
            before = {server: server.calls("OpenLease") for server in self.servers}
            bench = self.lab.bench(self.address, *workload)
            opened = eventually(
                "a lease opens", lambda: [one for one in before if one.calls("OpenLease") > before[one]]
            )
            return opened[0], bench

        benches = dict(one_more() for _ in self.servers)
        assert len(benches) == len(self.servers)
        return benches


def wait_for_more(series, servers, count=8):
    for server, before in [(server, server.metric(series)) for server in servers]:
        eventually(f"{server.name} has more {series}", lambda: server.metric(series) >= before + count)  # noqa: B023


def wait_for_calls(method, servers, count=8):
    wait_for_more(f'calls_total{{method="{method}",code="Ok"}}', servers, count)
