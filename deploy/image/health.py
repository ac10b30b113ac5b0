"""The image's health check: exit 0 if the gateway in this container is ready."""

import http.client
import os
import ssl
import sys


def ready(port: int) -> bool:
    # The certificate is for the public name, and this connection never leaves the container.
    unchecked = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE
    for connection in (
        http.client.HTTPConnection("127.0.0.1", port, timeout=4),
        http.client.HTTPSConnection("127.0.0.1", port, timeout=4, context=unchecked),
    ):
        try:
            connection.request("GET", "/ready")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            continue
    return False


if __name__ == "__main__":
    given = os.environ.get("DRAFTGATE_PORT", "").strip()
    sys.exit(0 if ready(int(given) if given.isdigit() else 8000) else 1)
