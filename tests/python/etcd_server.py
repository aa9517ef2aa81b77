"""A real etcd on loopback."""

import base64
import json
import os
import shutil
import socket
import subprocess
import urllib.request

import pytest

from harness import eventually
from ports import free_port


class Etcd:
    def __init__(self, folder, *flags, scheme="http"):
        if not shutil.which("etcd"):
            pytest.skip("needs etcd (etcd-server on Debian)")
        self._data, self._log, self.port = folder / "etcd", folder / "etcd.log", free_port()
        self.url, peer = f"{scheme}://127.0.0.1:{self.port}", f"http://127.0.0.1:{free_port()}"
        self._command = [
            *f"etcd --data-dir {self._data} --heartbeat-interval 20 --election-timeout 100".split(),
            *f"--listen-client-urls {self.url} --advertise-client-urls {self.url}".split(),
            *f"--listen-peer-urls {peer} --initial-advertise-peer-urls {peer} --initial-cluster default={peer}".split(),
            *flags,
        ]
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    def start(self):
        environment = {key: value for key, value in os.environ.items() if not key.startswith("ETCD")}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(self._command, env=environment, stderr=log)
        eventually(self._is_ready)

    def _is_ready(self):
        assert self._process.poll() is None, f"etcd did not start: {self._log.read_text()[-3000:]}"
        try:
            socket.create_connection(("127.0.0.1", self.port)).close()
            if self.url.startswith("http:"):
                self.contents()  # It answers once it has elected itself.
        except OSError:
            return False
        return True

    def kill(self, lose_data=False):
        self._process.kill()
        self._process.wait()
        if lose_data:
            shutil.rmtree(self._data)

    def call(self, method, **request):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.url}/v3/{method}", json.dumps(request).encode()) as reply:
            return json.load(reply)

    def contents(self):
        pairs = self.call("kv/range", key="AA==", range_end="AA==").get("kvs", [])
        return {base64.b64decode(pair["key"]).decode(): base64.b64decode(pair["value"]) for pair in pairs}
