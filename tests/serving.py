"""Real servers on loopback, in this process, over tiny models."""

import contextlib
import http.client
import json
import shutil
import threading
import time

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import regard
from regard.server.server import Server, listen
from regard.server.settings import Settings

OLD_COMPLETIONS = pytest.mark.filterwarnings("ignore:deprecated")  # as the client says of /v1/completions


def translator(saved):
    """The folder of a tiny T5 that claims to translate."""
    original = saved("t5")[1]
    folder = original.with_name(original.name + "-translator")
    if not folder.exists():
        shutil.copytree(original, folder)
        pairs = {f"translation_en_to_{code}": {"prefix": f"{code}: ", "num_beams": 2} for code in ("de", "fr")}
        config = json.loads((folder / "config.json").read_text()) | {"task_specific_params": pairs}
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def until(condition, seconds=60):
    for _ in range(100 * seconds):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("It never came to that.")


class Running:
    def __init__(self, folders, **settings):
        self.models = {name: regard.load(folder, threads=1) for name, folder in folders.items()}
        settings = Settings(port=0, **settings)
        listener = listen(settings)
        self.server, self.port = Server(self.models, settings, listener), listener.getsockname()[1]
        self.ready = threading.Event()
        self.thread = threading.Thread(target=self.server.run, args=[self.ready.set])
        self.client = openai.OpenAI(base_url=f"{self.server.url}/v1", api_key=settings.api_key or "none", max_retries=0)

    def __enter__(self):
        self.thread.start()
        until(lambda: self.ready.is_set() or not self.thread.is_alive())
        return self

    def __exit__(self, *_):
        self.client.close()
        self.server.stop()
        self.thread.join()

    def send(self, path, body=None, headers=None):
        return send(self.port, path, body, headers)

    def ask(self, path, body=None, headers=None):
        return answer(self.send(path, body, headers))

    def metric(self, name, **labels):
        samples = [s for family in text_string_to_metric_families(self.ask("/metrics")[1]) for s in family.samples]
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def scheduler(self, name):
        return self.models[name].runtime.engine.scheduler


def send(port, path, body=None, headers=None):
    """Makes a request, and gives its connection without waiting for the answer."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, headers or {})
    return connection


def answer(connection):
    """The status, and the body as JSON or else as text."""
    with contextlib.closing(connection):
        response = connection.getresponse()
        text = response.read().decode()
        return response.status, json.loads(text) if response.headers["Content-Type"] == "application/json" else text
