"""The certificate of a running server, which follows `fedcams renew` without a restart."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fedcams.deploy import certificates
from fedcams.deploy.kits import Kit

log = logging.getLogger("fedcams")

_REFRESH_INTERVAL_SECONDS = 1.0
_WARNING_INTERVAL_SECONDS = 24 * 3600.0


class IdentityWatcher:
    def __init__(self, kit: Kit) -> None:
        self._kit, self._lock = kit, threading.Lock()
        self._file_contents = self._read_files()
        self._identity = kit.read_server_identity()

    def _read_files(self) -> list[bytes]:
        paths = (self._kit.directory / name for name in ("server.crt", "server.key"))
        try:
            return [path.read_bytes() for path in paths]
        except OSError:
            return []

    def get_key_pair(self) -> tuple[bytes, bytes]:
        """Return the key and the certificate: the kit's if they are valid, or the previous ones."""
        with self._lock:
            if (contents := self._read_files()) != self._file_contents:
                self._file_contents = contents
                try:
                    self._identity = self._kit.read_server_identity()
                except (OSError, ValueError) as error:
                    log.warning("Keeping the previous certificate: %s", error)
                else:
                    expiry = certificates.get_expiry(self._identity.certificate)
                    log.info("Using the new certificate, which is valid until %s", expiry.date())
            return self._identity.key, self._identity.certificate

    def poll_until(self, stop_event: threading.Event) -> None:
        warning_time = time.monotonic()
        while not stop_event.wait(_REFRESH_INTERVAL_SECONDS):
            _, certificate = self.get_key_pair()
            if time.monotonic() - warning_time >= _WARNING_INTERVAL_SECONDS:
                warning_time = time.monotonic()
                try:
                    self._kit.check_expiry(certificate)
                except ValueError as error:
                    log.error("No site can reconnect: %s", error)


@contextmanager
def watch_identity(kit: Kit) -> Iterator[IdentityWatcher]:
    watcher, stop_event = IdentityWatcher(kit), threading.Event()
    threading.Thread(target=watcher.poll_until, args=(stop_event,), daemon=True).start()
    try:
        yield watcher
    finally:
        stop_event.set()
