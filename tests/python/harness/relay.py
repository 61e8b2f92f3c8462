"""A loopback relay between two engines of a test, which can record, damage, drop and cut."""

import contextlib
import socket
import threading
from dataclasses import dataclass, field


def endpoint(address):
    host, _, port = address.rpartition(":")
    return host, int(port)


@dataclass
class Stream:
    """One direction of one connection."""

    forward: bool  # from the side that dialled
    payload: bool  # of TCP's data connection, and not of the control connection
    seen: bytearray = field(default_factory=bytearray)


class Relay:
    def __init__(self, target):
        self.streams = []
        self.change = None  # change(stream, data) gives the bytes to pass on
        self.refusing = False
        self.target = target
        self._sockets = []
        self._threads = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._start(self._accept)

    def seen(self, **which):
        """All that the streams with these properties have carried."""
        streams = [s for s in self.streams if all(getattr(s, k) == v for k, v in which.items())]
        return b"".join(stream.seen for stream in streams)

    def discard(self):
        self.change = lambda stream, data: b""

    def flip_a_bit(self, *, payload, forward, after=0):
        """Damages one byte, `after` bytes further on in such a stream."""
        ahead = {}

        def change(stream, data):
            if (stream.payload, stream.forward) != (payload, forward):
                return data
            place = ahead.setdefault(id(stream), after)
            ahead[id(stream)] -= len(data)
            if place >= len(data):
                return data
            self.change = None
            return data[:place] + bytes([data[place] ^ 0x10]) + data[place + 1 :]

        self.change = change

    def cut(self):
        for connection in list(self._sockets):
            _shut(connection)

    def close(self):
        _shut(self._listener)
        self._threads[0].join()
        self.cut()
        for thread in self._threads:
            thread.join()
        for connection in (self._listener, *self._sockets):
            connection.close()

    def _start(self, function, *arguments):
        thread = threading.Thread(target=function, args=arguments, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _accept(self):
        while True:
            try:
                near, _ = self._listener.accept()
            except OSError:
                return
            far = socket.socket()
            self._sockets += [near, far]
            if self.refusing or far.connect_ex(endpoint(self.target)):
                _shut(near)
                continue
            for connection in (near, far):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            pair = [Stream(True, False), Stream(False, False)]
            self.streams += pair
            self._start(self._carry, near, far, pair[0], pair)
            self._start(self._carry, far, near, pair[1], pair)

    def _carry(self, source, target, stream, pair):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                if not stream.seen and data.startswith(b"KVFDATA\n"):
                    pair[0].payload = pair[1].payload = True
                stream.seen += data
                change = self.change
                target.sendall(change(stream, data) if change else data)
        _shut(source)
        _shut(target)


def _shut(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
