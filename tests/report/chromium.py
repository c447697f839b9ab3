"""A minimal DevTools client that opens a page, evaluates expressions and captures it."""

import base64
import json
import os
import select
import shutil
import subprocess
import sys

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --remote-debugging-pipe"
)
# Chromium reads commands from file descriptor 3 and writes responses to 4.
_REDIRECT_DESCRIPTORS = 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null'
_TIMEOUT_SECONDS = 120


class Chromium:
    def __init__(self, profile):
        executable = shutil.which("chromium") or shutil.which("chromium-browser")
        assert executable, "The browser tests need chromium on PATH."
        flags = [*_FLAGS.split(), f"--user-data-dir={profile}"]
        if sys.platform != "win32" and os.geteuid() == 0:
            flags.append("--no-sandbox")  # required when running as root
        self._process = subprocess.Popen(
            ["sh", "-c", _REDIRECT_DESCRIPTORS, "sh", executable, *flags, "about:blank"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )
        self._buffer, self._request_id, self._session_id, self._events = b"", 0, None, []
        tab = self.call("Target.createTarget", url="about:blank")
        self._session_id = self.call("Target.attachToTarget", flatten=True, **tab)["sessionId"]
        for domain in ("Page", "Runtime", "Network"):
            self.call(f"{domain}.enable")

    def close(self):
        self._process.terminate()
        self._process.communicate(timeout=_TIMEOUT_SECONDS)

    def open(self, path, enable_scripts=True, width=1280, height=800):
        viewport = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600}
        self.call("Emulation.setDeviceMetricsOverride", **viewport)
        self.call("Emulation.setScriptExecutionDisabled", value=not enable_scripts)
        self.call("Emulation.setEmulatedMedia", media="")
        self._events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.get_events("Page.loadEventFired"):
            self._events.append(self._read_message())

    def evaluate(self, expression):
        """This works even if the page's scripts are disabled."""
        response = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in response, response
        return response["result"].get("value")

    def get_events(self, method):
        return [event["params"] for event in self._events if event.get("method") == method]

    def capture_screenshot(self, **options):
        return base64.b64decode(self.call("Page.captureScreenshot", **options)["data"])

    def print_pdf(self):
        return base64.b64decode(self.call("Page.printToPDF")["data"])

    def call(self, method, **params):
        self._request_id += 1
        message = {"id": self._request_id, "method": method, "params": params}
        message |= {"sessionId": self._session_id} if self._session_id else {}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while (response := self._read_message()).get("id") != self._request_id:
            self._events.append(response)
        assert "error" not in response, response
        return response["result"]

    def _read_message(self):
        while b"\0" not in self._buffer:
            readable, _, _ = select.select([self._process.stdout], [], [], _TIMEOUT_SECONDS)
            assert readable, f"Chromium did not respond in {_TIMEOUT_SECONDS} s."
            chunk = self._process.stdout.read(1 << 20)
            assert chunk, "Chromium has exited."
            self._buffer += chunk
        message, _, self._buffer = self._buffer.partition(b"\0")
        return json.loads(message)
