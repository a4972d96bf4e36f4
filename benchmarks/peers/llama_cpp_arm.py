"""llama.cpp's server as an arm, on a socket file of its own."""

import atexit
import ctypes
import json
import socket
import subprocess
import time
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from .arm import Answer, Arm, Json, serve

_COUNTERS = {"cached_tokens": "cache_n", "drafted_tokens": "draft_n", "accepted_tokens": "draft_n_accepted"}


def server_flags(settings: Json, context: int, threads: int) -> list[str]:
    flags = {
        "--threads": threads,
        "--parallel": settings["slots"],
        "--ctx-size": settings["slots"] * context,
        "--flash-attn": settings["flash_attention"],
        # Each slot keeps the instruction. This second cache would copy captions that never come again.
        "--cache-ram": 0,
    }
    if lookup := settings.get("ngram_and_draft"):
        flags["--spec-type"] = "ngram-simple"
        flags["--spec-ngram-simple-size-n"], flags["--spec-ngram-simple-size-m"] = lookup
    unified = "--kv-unified" if settings.get("unified_kv") else "--no-kv-unified"
    switches = ["--cont-batching", "--cache-prompt", unified, "--no-ui", "--offline"]
    return [*switches, *(str(word) for pair in flags.items() for word in pair)]


class LlamaCpp(Arm):
    def __init__(self, spec: Json) -> None:
        self._program, self._settings = Path(spec["server"]), spec["settings"]
        self._socket = str(Path(spec["scratch"], "llama.sock"))
        self._flags = server_flags(self._settings, spec["context"], spec["threads"])
        self._is_primed = False
        self._totals = dict.fromkeys(_COUNTERS, 0.0)
        model = spec["files"][self._settings["weights"]]
        paths = ["--model", model, "--host", self._socket, "--slot-save-path", spec["scratch"]]
        server = subprocess.Popen([self._program, *paths, *self._flags], stdin=subprocess.DEVNULL)
        atexit.register(server.kill)
        while not self._is_ready():
            if server.poll() is not None:
                raise SystemExit(server.returncode or 1)  # Its own last words stay the log's last.
            time.sleep(0.1)

    def about(self) -> Json:
        library = ctypes.CDLL(str(next(self._program.parent.glob("libllama.*"))))
        library.llama_print_system_info.restype = ctypes.c_char_p
        return {
            "version": self._ask("/props")["build_info"],
            "weights": self._settings["weights"],
            "system_info": library.llama_print_system_info().decode().strip(" |"),
            "flags": " ".join(self._flags),
        }

    def generate(self, prompts: list[str], max_tokens: int, exact: bool) -> list[Answer]:
        if not self._is_primed:
            self._fill_slots(prompts[0])
        greedy = {"temperature": 0, "samplers": ["top_k"], "top_k": 1}
        reply = self._ask(
            "/completion", {"prompt": prompts, "n_predict": max_tokens, "ignore_eos": exact, **greedy}
        )
        results = sorted(reply if isinstance(reply, list) else [reply], key=lambda result: result["index"])
        for name, theirs in _COUNTERS.items():
            self._totals[name] += sum(result["timings"].get(theirs, 0) for result in results)
        return [
            Answer(each["content"], each["tokens_evaluated"], each["tokens_predicted"]) for each in results
        ]

    def counters(self) -> dict[str, float]:
        return dict(self._totals)

    def _fill_slots(self, prompt: str) -> None:
        """Slots share no prefix. So the warm-up gives each the instruction, as a long job would."""
        self._ask("/completion", {"prompt": prompt, "n_predict": 1, "id_slot": 0})
        self._ask("/slots/0?action=save", {"filename": "warm"})
        for slot in range(1, self._settings["slots"]):
            self._ask(f"/slots/{slot}?action=restore", {"filename": "warm"})
        self._is_primed = True

    def _is_ready(self) -> bool:
        try:
            return bool(self._ask("/health"))
        except OSError:
            return False

    def _ask(self, path: str, body: Json | None = None) -> Any:
        connection = HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.connect(self._socket)
            connection.request("POST" if body else "GET", path, body and json.dumps(body))
            response = connection.getresponse()
            reply = response.read().decode()
        if response.status != 200:
            raise OSError(f"llama-server answered {response.status}: {reply}")
        return json.loads(reply)


if __name__ == "__main__":
    serve(LlamaCpp)
