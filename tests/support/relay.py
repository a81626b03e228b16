"""A loopback TCP relay to a test's own server, which misbehaves on command. It knows no protocol."""

import contextlib
import socket
import threading
import time


class Relay:
    """Clients connect to `port`, and reach `target_port` on 127.0.0.1."""

    def __init__(self, target_port):
        self.target_port = target_port
        self.swallowed = 0
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self._listener.settimeout(0.05)
        self.port = self._listener.getsockname()[1]
        self._lock = threading.Lock()
        self._pairs = set()
        self._to_swallow = 0
        self._delay = 0.0
        self._flowing = threading.Event()
        self._flowing.set()
        self._closed = False
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def cut(self):
        """End every open connection. New ones are accepted."""
        with self._lock:
            pairs = list(self._pairs)
        for pair in pairs:
            self._end(pair)

    def swallow_reply(self):
        """Drop the next bytes that the server sends on any connection, and cut that connection."""
        with self._lock:
            self._to_swallow += 1

    def delay(self, seconds):
        """Hold each chunk this long, in both directions."""
        self._delay = seconds

    def silence(self):
        """Forward nothing, but keep the sockets open. What was held back arrives after `heal`."""
        self._flowing.clear()

    def heal(self):
        with self._lock:
            self._to_swallow = 0
        self._delay = 0.0
        self._flowing.set()

    def close(self):
        self._closed = True
        self._acceptor.join()
        self._listener.close()
        self.cut()
        self.heal()

    def _accept(self):
        while not self._closed:
            try:
                client, _ = self._listener.accept()
            except OSError:
                continue
            try:
                server = socket.create_connection(("127.0.0.1", self.target_port))
            except OSError:
                client.close()
                continue
            pair = (client, server)
            for end in pair:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                self._pairs.add(pair)
            threading.Thread(target=self._serve, args=(pair,), daemon=True).start()

    def _serve(self, pair):
        client, server = pair
        replies = threading.Thread(target=self._pump, args=(pair, server, client), daemon=True)
        replies.start()
        self._pump(pair, client, server)
        replies.join()
        # Only now, or a pump could read from a descriptor that has been given to another socket.
        with self._lock:
            client.close()
            server.close()

    def _pump(self, pair, source, sink):
        with contextlib.suppress(OSError):
            while chunk := source.recv(65536):
                if source is pair[1] and self._swallows():
                    break
                if self._delay:
                    time.sleep(self._delay)
                self._flowing.wait()
                sink.sendall(chunk)
        self._flowing.wait()
        self._end(pair)

    def _swallows(self):
        with self._lock:
            if not self._to_swallow:
                return False
            self._to_swallow -= 1
            self.swallowed += 1
            return True

    def _end(self, pair):
        with self._lock:
            self._pairs.discard(pair)
            for end in pair:
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)
