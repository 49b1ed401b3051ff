"""A container's health check: exits with 0 when the server beside it is ready."""

import os
import sys
from http.client import HTTPConnection

if __name__ == "__main__":
    connection = HTTPConnection("127.0.0.1", int(os.environ.get("SKEWBOX_PORT", 8000)), timeout=8)
    connection.request("GET", "/readyz")
    sys.exit(connection.getresponse().status != 200)
