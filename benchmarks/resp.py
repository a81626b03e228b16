"""Just enough of a Redis client to count things, from environments that have none."""

import socket
from urllib.parse import urlsplit


class Counter:
    def __init__(self, url: str) -> None:
        address = urlsplit(url)
        with socket.create_connection((address.hostname, address.port), timeout=30) as connection:
            self._stream = connection.makefile("rwb")

    def ask(self, *words: str) -> int:
        """Send a command whose reply is an integer."""
        parts = "".join(f"${len(word)}\r\n{word}\r\n" for word in words)
        self._stream.write(f"*{len(words)}\r\n{parts}".encode())
        self._stream.flush()
        reply = self._stream.readline()
        if not reply.startswith(b":"):
            raise RuntimeError(f"{words[0]}: Redis answered {reply!r}")
        return int(reply[1:])

    def keys(self, pattern: str) -> int:
        return self.ask("EVAL", "return #redis.call('KEYS', ARGV[1])", "0", pattern)

    def memory(self) -> int:
        return self.ask(
            "EVAL", "return tonumber(redis.call('INFO', 'memory'):match('used_memory:(%d+)'))", "0"
        )

    def close(self) -> None:
        self._stream.close()
