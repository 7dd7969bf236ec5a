"""Asks llama.cpp's server about a GGUF file."""

import contextlib
import http.client
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class Server:
    def __init__(self, port: int) -> None:
        self.port = port

    def ask(self, path: str, **body: Any) -> Any:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 300)) as link:
            link.request("POST" if body else "GET", path, json.dumps(body) if body else None)
            return json.load(link.getresponse())

    def is_ready(self) -> bool:
        try:
            return bool(self.ask("/health").get("status") == "ok")
        except OSError:
            return False

    def ids(self, text: str) -> list[int]:
        return list(self.ask("/tokenize", content=text, add_special=True)["tokens"])

    def likeliest(self, ids: list[int], count: int) -> dict[int, float]:
        """The log-probabilities of the likeliest tokens after `ids`."""
        settings = {"n_predict": 1, "n_probs": count, "cache_prompt": False, "temperature": 0}
        # The server holds back a token that is half a character, or a stop, so it gets a digit.
        answer = self.ask("/completion", prompt=ids, grammar="root ::= [0-9]", **settings)
        return {
            it["id"]: it["logprob"] for it in answer["completion_probabilities"][0]["top_logprobs"]
        }


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def serving(programs: Path, model: Path) -> Iterator[Server]:
    server = Server(free_port())
    flags = f"--port {server.port} -c 1024 -np 1 -fa off -ctk f32 -ctv f32 --no-warmup --offline"
    command = [str(programs / "llama-server"), "-m", str(model), *flags.split()]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log) as child,
    ):
        try:
            while not server.is_ready():
                if child.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(log.read().decode(errors="replace")[-2000:])
                time.sleep(0.05)
            yield server
        finally:
            child.kill()
