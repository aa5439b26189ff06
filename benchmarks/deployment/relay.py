"""A site's link: a TCP relay on loopback that counts bytes, and that can stall or disconnect."""

import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, port: int, *, is_proxy: bool = False) -> None:
        """With `is_proxy`, each client starts with an HTTP CONNECT request, for any host."""
        self._port, self._is_proxy = port, is_proxy
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets: set[socket.socket] = set()
        self._is_open, self._lock = threading.Event(), threading.Lock()
        self._is_open.set()
        self.byte_count = 0
        """Both ways, with TLS and HTTP/2."""
        threading.Thread(target=self._accept_clients, daemon=True).start()

    def stall(self) -> None:
        """Forward nothing, as when packets are dropped."""
        self._is_open.clear()

    def resume(self) -> None:
        self._is_open.set()

    def disconnect(self) -> None:
        """Close every connection, and discard the data in transit."""
        for connection in list(self._sockets):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.disconnect()
        self.resume()

    def _accept_clients(self) -> None:
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._relay_client, args=(client,), daemon=True).start()

    def _relay_client(self, client: socket.socket) -> None:
        with (
            client,
            suppress(OSError),
            socket.create_connection(("127.0.0.1", self._port)) as server,
        ):
            if self._is_proxy:
                with client.makefile("rb") as lines:
                    while lines.readline().strip():
                        pass
                client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            self._sockets |= {client, server}
            download = threading.Thread(
                target=self._forward_bytes, args=(server, client), daemon=True
            )
            download.start()
            self._forward_bytes(client, server)
            download.join()
            self._sockets -= {client, server}

    def _forward_bytes(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 18):
                self._is_open.wait()
                with self._lock:
                    self.byte_count += len(data)
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
