"""A TCP relay on loopback that a test can stop, cut or damage at a chosen byte."""

import contextlib
import socket
import threading


class Trap:
    """Springs once `after` bytes have come back on a connection whose last request began with `request`."""

    def __init__(self, request, after, *, damage=False):
        self.request = request
        self.left = after
        self.damage = damage
        self.tap = None
        self.sprung = threading.Event()
        self.go_on = threading.Event()


class Tap:
    def __init__(self, target):
        """`target` returns the port to relay to."""
        self.target = target
        self.trap = None
        self.rewrite = lambda data: data
        self.open = True
        self._sockets = set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Until `open` is set again."""
        self.open = False
        for one in list(self._sockets):
            _shut(one)

    def close(self):
        self.cut()
        _shut(self._listener)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, client):
        with client, contextlib.suppress(OSError):
            if not self.open:
                return
            with socket.create_connection(("127.0.0.1", self.target())) as server:
                pair = {client, server}
                for one in pair:
                    one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets |= pair
                asked = [b""]
                back = threading.Thread(target=self._relay_back, args=[server, client, asked], daemon=True)
                back.start()
                with contextlib.suppress(OSError):
                    while data := client.recv(1 << 16):
                        if data.startswith((b"GET ", b"POST ")):
                            asked[0] = data[:64]
                        server.sendall(data)
                _shut(server)
                back.join()
                self._sockets -= pair

    def _relay_back(self, server, client, asked):
        with contextlib.suppress(OSError):
            while data := self.rewrite(server.recv(1 << 16)):
                trap = self.trap
                if trap and not trap.sprung.is_set() and asked[0].startswith(trap.request):
                    head, data = data[: trap.left], data[trap.left :]
                    trap.left -= len(head)
                    client.sendall(head)
                    if data:
                        trap.tap = self
                        trap.sprung.set()
                        if trap.damage:
                            data = bytes([data[0] ^ 1]) + data[1:]
                        else:
                            trap.go_on.wait()
                client.sendall(data)
        _shut(client)


def _shut(one):
    with contextlib.suppress(OSError):
        one.shutdown(socket.SHUT_RDWR)
