"""A TCP relay to a test's own server, which misbehaves on command. It knows no protocol."""

import contextlib
import socket
import threading
import time


class Relay:
    """Clients connect to `port` at `address`, and reach `target_port` on 127.0.0.1.

    `bytes_to_server` and `bytes_to_clients` count what it has forwarded. Bytes are counted before they
    are sent, so a call that has returned is counted in full.
    """

    def __init__(self, target_port, address="127.0.0.1"):
        self.target_port = target_port
        self.swallowed = 0
        self.bytes_to_server = 0
        self.bytes_to_clients = 0
        self._listener = socket.create_server((address, 0), backlog=512)
        self._listener.settimeout(0.05)
        self.port = self._listener.getsockname()[1]
        self._lock = threading.Lock()
        self._pairs = set()
        self._to_swallow = 0
        self._delay = 0.0
        self._bandwidth = None
        self._busy_until = {"to server": 0.0, "to clients": 0.0}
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

    def throttle(self, bytes_per_second):
        """Limit each direction to this rate, or lift the limit with None.

        All connections share the rate and take turns, as on a real link: a short message waits for
        the rest of its own connection's traffic, but only for a moment of each other's.
        """
        self._bandwidth = bytes_per_second

    def silence(self):
        """Forward nothing, but keep the sockets open. What was held back arrives after `heal`."""
        self._flowing.clear()

    def heal(self):
        with self._lock:
            self._to_swallow = 0
        self._delay = 0.0
        self._bandwidth = None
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
            while chunk := source.recv(self._chunk_size()):
                if source is pair[1] and self._swallows():
                    break
                if self._delay:
                    time.sleep(self._delay)
                self._wait_for_bandwidth("to server" if source is pair[0] else "to clients", len(chunk))
                self._flowing.wait()
                with self._lock:
                    if source is pair[0]:
                        self.bytes_to_server += len(chunk)
                    else:
                        self.bytes_to_clients += len(chunk)
                sink.sendall(chunk)
        self._flowing.wait()
        self._end(pair)

    def _chunk_size(self):
        """On a throttled link, a connection's turn lasts 10 ms at most."""
        bandwidth = self._bandwidth
        return min(65536, max(1, int(bandwidth / 100))) if bandwidth else 65536

    def _wait_for_bandwidth(self, direction, size):
        if bandwidth := self._bandwidth:
            with self._lock:
                now = time.monotonic()
                done = self._busy_until[direction] = max(now, self._busy_until[direction]) + size / bandwidth
            time.sleep(done - now)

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
