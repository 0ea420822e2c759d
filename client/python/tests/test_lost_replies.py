"""A connection breaks after the server has run some commands, and before their replies have arrived."""

import contextlib
import socket
import threading
import time

import pytest
import telegpu


class Relay:
    """Carries connections to a server, and drops the server's side of them while it is muted."""

    def __init__(self, server):
        host, port = server.rsplit(":", 1)
        self.server = (host, int(port))
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.sockets = []
        self.is_muted = False
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self.listener.accept()
                far = socket.create_connection(self.server)
                self.sockets += [near, far]
                threading.Thread(target=self.carry, args=(near, far, False), daemon=True).start()
                threading.Thread(target=self.carry, args=(far, near, True), daemon=True).start()

    def carry(self, source, target, may_drop):
        with source, contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if not (may_drop and self.is_muted):
                    target.sendall(data)

    def cut(self):
        sockets, self.sockets = self.sockets, []
        for each in sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self.is_muted = False

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
        self.cut()


@pytest.fixture
def unheard():
    """Gives a client, and a block whose commands the server runs without the client ever getting their replies."""
    # With this limit, the server keeps only the latest reply.
    with (
        telegpu.Server("cpu", ["--max-user-queued-bytes", "1B"]) as server,
        contextlib.closing(Relay(server.address)) as relay,
        telegpu.connect(relay.address, token=server.token, same_host=False) as gpu,
    ):

        @contextlib.contextmanager
        def losing_replies():
            relay.is_muted = True
            yield
            # An idle caller's work is sent after a moment, and the reply to the upload then displaces its reply.
            time.sleep(0.5)
            gpu.tensor([1.0])
            time.sleep(0.2)
            relay.cut()

        yield gpu, losing_replies


def test_a_write_whose_reply_is_lost_runs_once(unheard):
    gpu, losing_replies = unheard
    x = gpu.zeros(4, "i32")
    for turn in range(3):
        assert x.tolist() == [turn] * 4
        with losing_replies():
            x += 1
    assert x.tolist() == [3] * 4


def test_a_failure_whose_reply_is_lost_costs_only_what_depends_on_it(unheard):
    gpu, losing_replies = unheard
    x = gpu.zeros(4, "i32")
    beyond = gpu.tensor([9])
    for turn in range(2):
        assert x.tolist() == [turn] * 4
        with losing_replies():
            x += 1
            picked = x[beyond]
        assert x.tolist() == [turn + 1] * 4
        with pytest.raises(IndexError):
            picked.numpy()
