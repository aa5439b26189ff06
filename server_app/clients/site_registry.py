"""Which site is behind which node. Flower's node ids are random, and a site's name is stable."""

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import msgspec

from compression.errors import WireError
from conf.schema import Settings
from conf.session import SITE_NAME, get_site_settings
from strategies.round import wire
from strategies.round.secure.keys import attach_certificate
from strategies.round.wire import (
    Credential,
    Hello,
    Introduction,
    Traffic,
    TransportResponse,
    Undelivered,
    parse_response,
    sanitize_text,
)
from transport.base import Transport
from workloads.source import Survey

log = logging.getLogger("fedcams")

MAX_SURVEY_BYTES = 16 << 20
_REFRESH_INTERVAL_SECONDS = 0.25
_HELLO_INTERVAL_SECONDS = 10.0
_NO_CERTIFICATE = "its key is not certified (`fedcams certify` does that)"


@runtime_checkable
class Membership(Protocol):
    """A transport that authenticates its nodes. On any other, nodes name themselves."""

    def list_members(self) -> list[str]:
        """Return the sites that may take part now."""

    def get_site_name(self, node: int) -> str | None: ...

    def get_certificate(self, site: str) -> bytes:
        """Return the authority's certificate of a member's key, or b"" if there is none."""

    def limit_reply_bytes(self, max_bytes: int) -> None:
        """Refuse a reply of more bytes before it is in memory."""


@dataclass
class _HelloState:
    call: str | None = None
    retry_at: float = 0.0
    problem: str = ""


def create_hello(settings: Settings, unmasked_reason: str = "") -> wire.Frame:
    site_settings = msgspec.json.encode(get_site_settings(settings))
    return wire.Frame(Hello(wire.Section(site_settings), settings.rounds, unmasked_reason))


class SiteRegistry:
    def __init__(self, transport: Transport, settings: Settings, traffic: Traffic) -> None:
        self._transport, self._traffic = transport, traffic
        self.membership = transport if isinstance(transport, Membership) else None
        self._settings, self._hello = settings, create_hello(settings)
        self._hellos: dict[int, _HelloState] = {}
        self._refreshed_at = -_REFRESH_INTERVAL_SECONDS
        self.nodes: dict[str, int] = {}
        """The sites that are connected and have introduced themselves."""
        self.surveys: dict[str, Survey] = {}
        self.problems: dict[str, str] = {}
        self.credentials: dict[str, Credential | None] = {}
        self.requires_credentials = False

    def set_unmasked_reason(self, reason: str | None) -> None:
        self._hello = create_hello(self._settings, reason or "")

    def find_key_obstacle(self, sites: Iterable[str]) -> str | None:
        """Return why one of `sites` can't mask its update. An absent one may have only a kit."""
        for site in sites:
            if site in self.credentials:
                problem = _find_key_problem(self.credentials[site])
            else:
                problem = None if self._get_certificate(site) else _NO_CERTIFICATE
            if problem:
                return f"site {site} can't mask its update: {problem}"
        return None

    def _get_certificate(self, site: str) -> bytes:
        return self.membership.get_certificate(site) if self.membership else b""

    def get_hello_calls(self) -> dict[str, int]:
        return {hello.call: node for node, hello in self._hellos.items() if hello.call}

    def refresh_nodes(self) -> None:
        """Remove the nodes that have disconnected, and send `Hello` to new ones."""
        now = time.monotonic()
        if now - self._refreshed_at < _REFRESH_INTERVAL_SECONDS:
            return
        self._refreshed_at = now
        connected = set(self._transport.list_nodes())
        for site, node in list(self.nodes.items()):
            if node not in connected:
                log.warning("Site %s has gone offline", site)
                del self.nodes[site]
        self._hellos = {node: g for node, g in self._hellos.items() if node in connected}
        for node in connected - set(self.nodes.values()):
            state = self._hellos.setdefault(node, _HelloState())
            if state.call is None and now >= state.retry_at:
                (state.call,) = self._transport.send_requests([(node, self._hello)])
                self._traffic.setup_bytes += len(self._hello)

    def handle_introduction(self, node: int, response: TransportResponse) -> None:
        if (state := self._hellos.get(node)) is None:
            return
        state.call, state.retry_at = None, time.monotonic() + _HELLO_INTERVAL_SECONDS
        self._traffic.setup_bytes += 0 if isinstance(response, Undelivered) else len(response)
        site = self.membership.get_site_name(node) if self.membership else None
        try:
            introduction = parse_response(response, Introduction)
            if self.membership is None and SITE_NAME.fullmatch(introduction.site):
                site = introduction.site
            site = self._validate_introduction(site, introduction)
        except (WireError, msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            if state.problem != (problem := sanitize_text(str(error))):
                state.problem = self.problems[site or f"node {node}"] = problem
                log.warning("Site %s can't join: %s", site or f"at node {node}", problem)
            return
        del self._hellos[node]
        for name in (site, f"node {node}"):
            self.problems.pop(name, None)
        self.nodes[site] = node
        log.info(
            "Site %s has connected, and trains on %s", site, sanitize_text(introduction.device)
        )

    def _validate_introduction(self, site: str | None, introduction: Introduction) -> str:
        if introduction.problem:
            raise WireError(introduction.problem)
        if site is None:
            raise WireError("it has no valid site name")
        if site in self.nodes:
            raise WireError("another connected node has that name")
        if introduction.survey is None or len(introduction.survey.data) > MAX_SURVEY_BYTES:
            raise WireError(f"its data's description is missing or over {MAX_SURVEY_BYTES:,} bytes")
        credential = introduction.credential
        if credential and (certificate := self._get_certificate(site)):
            credential = attach_certificate(credential, certificate)
        if self.requires_credentials and (problem := _find_key_problem(credential)):
            raise WireError(f"the run has secure aggregation, and {problem}")
        self.credentials[site] = credential
        self.surveys[site] = msgspec.json.decode(introduction.survey.data, type=Survey)
        return site


def _find_key_problem(credential: Credential | None) -> str | None:
    if credential is None:
        return "it has no kit in its node config, or has privacy.secure_aggregation=false"
    return None if credential.certificate else _NO_CERTIFICATE
