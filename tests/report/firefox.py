"""A minimal Marionette client that prints a page with Firefox."""

import base64
import json
import shutil
import socket
import subprocess
import time

_TIMEOUT_SECONDS = 120
_PREFERENCES = {
    "marionette.port": 0,  # any free port; Firefox writes its number to the profile
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
}


def print_with_firefox(page, profile):
    """Return the PDF as bytes."""
    executable = shutil.which("firefox-esr") or shutil.which("firefox")
    assert executable, "The browser tests need firefox on PATH."
    lines = (f'user_pref("{key}", {json.dumps(value)});' for key, value in _PREFERENCES.items())
    (profile / "user.js").write_text("\n".join(lines))
    command = [executable, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as firefox:
        try:
            address = ("127.0.0.1", _wait_for_port(profile / "MarionetteActivePort"))
            with (
                socket.create_connection(address, _TIMEOUT_SECONDS) as connection,
                connection.makefile("rwb") as stream,
            ):
                _read_message(stream)  # the handshake
                _send_command(stream, "NewSession")
                _send_command(stream, "Navigate", url=page.as_uri())
                return base64.b64decode(_send_command(stream, "Print")["value"])
        finally:
            firefox.terminate()


def _wait_for_port(port_file):
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not (port_file.exists() and port_file.read_text()):
        assert time.monotonic() < deadline, f"Firefox did not start in {_TIMEOUT_SECONDS} s."
        time.sleep(0.1)
    return int(port_file.read_text())


def _send_command(stream, command, **parameters):
    message = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
    stream.write(b"%d:%s" % (len(message), message))
    stream.flush()
    _, _, error, result = _read_message(stream)
    assert not error, error
    return result


def _read_message(stream):
    length = b""
    while (digit := stream.read(1)).isdigit():
        length += digit
    return json.loads(stream.read(int(length)))
