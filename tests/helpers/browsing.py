"""Headless Chromium, driven through its debugging pipe, with no network."""

import base64
import contextlib
import json
import os
import select
import shutil
import subprocess
from pathlib import Path

import offline
from support import TIME_LIMIT, started

CHROMIUM = shutil.which("chromium")
_OPTIONS = (
    "--headless",
    "--remote-debugging-pipe",
    "--no-sandbox",  # it does not start as root with one
    "--no-first-run",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--hide-scrollbars",
)


@contextlib.contextmanager
def browser(folder):
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null', "sh", CHROMIUM, *_OPTIONS]
    command.append(f"--user-data-dir={folder}/profile")
    command = offline.wrapped(command) if offline.is_available() else command
    with started(command, cwd=folder, stderr=subprocess.DEVNULL) as process:
        yield Tab(process)


class Tab:
    def __init__(self, process):
        self._process, self._unread, self._serial, self._session, self.events = process, b"", 0, {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log", "Runtime"):
            self.call(f"{domain}.enable")

    def open(self, path, *, width=1000, scheme="light", media="screen", policy=True):
        """Without `policy`, the page's Content-Security-Policy protects it from nothing."""
        self.call("Page.setBypassCSP", enabled=not policy)
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=600, deviceScaleFactor=1, mobile=False)
        self.call(
            "Emulation.setEmulatedMedia", media=media, features=[{"name": "prefers-color-scheme", "value": scheme}]
        )
        self.events.clear()
        self.call("Page.navigate", url=Path(path).as_uri())
        while not self.heard("Page.loadEventFired"):
            self._receive()
        return self

    def heard(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def requests(self):
        return [event["request"]["url"] for event in self.heard("Network.requestWillBeSent")]

    def complaints(self):
        return [event["entry"]["text"] for event in self.heard("Log.entryAdded")]

    def value(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, expression="e.textContent"):
        return self.value(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => {expression})")

    def screenshot(self, height=None):
        width, whole = self.value("[innerWidth, document.documentElement.scrollHeight]")
        clip = {"x": 0, "y": 0, "width": width, "height": height or whole, "scale": 1}
        return base64.b64decode(self.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)["data"])

    def call(self, method, **parameters):
        self._serial += 1
        request = {"id": self._serial, "method": method, "params": parameters, **self._session}
        self._process.stdin.write(json.dumps(request) + "\0")
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != self._serial:
            pass
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], TIME_LIMIT)[0], "Chromium does not answer"
            more = os.read(self._process.stdout.fileno(), 1 << 20)
            assert more, "Chromium has ended"
            self._unread += more
        line, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(line)
        if "method" in message:
            self.events.append(message)
        return message
