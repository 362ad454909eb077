"""The bundled sandbox provider, as a real process."""

import subprocess
import sys

import httpx

from portal import bundled


class Sandbox:
    def __init__(self, data):
        self.command = [sys.executable, bundled.AGENTS / "sandbox/server.py", "--data", data]
        self.http = httpx.Client(trust_env=False, timeout=30)

    def start(self):
        self.process = subprocess.Popen([*self.command, "--port", "0"], stdout=subprocess.PIPE)
        self.url = self.process.stdout.readline().decode().split()[-1]

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def get(self, path, **params):
        return self.http.get(self.url + path, params=params).raise_for_status().json()

    def post(self, path, body, key=None, **options):
        headers = {"Idempotency-Key": key} if key else {}
        return self.http.post(self.url + path, json=body, headers=headers, **options)

    def outcomes(self):
        return [(call["path"], call["outcome"]) for call in self.get("/calls")]
