"""Warnings for failed TLS handshakes, which gRPC reports only in its native log on stderr."""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr

_WARNINGS = {
    rb"WRONG_VERSION_NUMBER|HTTPS?_(PROXY_)?REQUEST": "Rejected a plaintext client: this port "
    "needs TLS. Start the node with its kit, and without --insecure",
    rb"UNKNOWN_CA|_CERTIFICATE": "A client doesn't trust this server's certificate: its kit may be "
    "another federation's",
}
_INFO_LINE = re.compile(rb"I\d{4} |W\d{4} .*Log level INFO|WARNING: All log messages before")


@contextmanager
def report_handshake_failures(log_warning: Callable[[str], None]) -> Iterator[None]:
    """Filter file descriptor 2. Enter it before gRPC starts; other output passes through."""
    if os.environ.get("GRPC_VERBOSITY", "error").lower() != "error":  # The user wants gRPC's log.
        yield
        return
    os.environ["GRPC_VERBOSITY"] = "info"
    read_descriptor, write_descriptor = os.pipe()
    with open(os.dup(2), "w", buffering=1, errors="backslashreplace") as stderr:

        def filter_lines() -> None:
            with open(read_descriptor, "rb") as lines:
                for line in lines:
                    if not _INFO_LINE.match(line):
                        stderr.write(line.decode(errors="replace"))
                    for pattern, warning in _WARNINGS.items():
                        if b"Handshake failed" in line and re.search(pattern, line):
                            log_warning(warning)

        thread = threading.Thread(target=filter_lines, daemon=True)
        thread.start()
        sys.stderr.flush()
        os.dup2(write_descriptor, 2)
        os.close(write_descriptor)
        try:
            with redirect_stderr(stderr):
                yield
        finally:
            os.dup2(stderr.fileno(), 2)
            thread.join(1)
