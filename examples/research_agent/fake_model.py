"""A stand-in for a model, on loopback. It reads a prompt, and answers with one token on each line."""

import contextlib
import threading
from collections import Counter
from socketserver import StreamRequestHandler, ThreadingTCPServer

# Only three searches ever finish. They are chosen by arrival, since any eight scouts may start first.
FINDINGS = {2: "Arn has 3.", 5: "Brae has 9.", 7: "Calf has 1."}


class FakeModel(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Call)
        self.lock = threading.Lock()
        self.calls: Counter[str] = Counter()
        # These answers stop after two tokens until their event is set, so that things can go wrong meanwhile.
        self.may_finish = {verb: threading.Event() for verb in ("Plan", "Write", "Search")}

    def answer(self, prompt: str) -> tuple[str, threading.Event | None]:
        verb, _, rest = prompt.partition(" ")
        with self.lock:
            arrival = self.calls["Search"] + self.calls["Find"] + 1
            if verb == "Search" and arrival in FINDINGS:
                verb, text = "Find", FINDINGS[arrival]
            elif verb == "Search":
                text = "Still looking for it."
            elif verb == "Plan":
                text = "I will ask fifty sources."
            else:
                text = f"{'Ahoy' if verb == 'Sing' else 'Dear'} {rest.removeprefix('to ')}"
            self.calls[verb] += 1
        return text, self.may_finish.get(verb)


class Call(StreamRequestHandler):
    server: FakeModel

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # The caller has been cancelled or killed.
            if not (prompt := self.rfile.readline().decode().strip()):
                return
            text, may_finish = self.server.answer(prompt)
            for count, word in enumerate(text.split()):
                if count == 2 and may_finish:
                    may_finish.wait()
                self.wfile.write(f"{word} \n".encode())
            self.wfile.write(b"\n")
