"""The process's one `RequestHandler`.

Flower pickles the ClientApp for every message. This module is only referred to, so what it holds
lives as long as the process, and data and model load once.
"""

import sys
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from client_app.startup import suspend_garbage_collection

if TYPE_CHECKING:
    from flwr.clientapp import ClientApp

    from client_app.handler import RequestHandler


_objects: dict[str, Any] = {}


def load_client_app(objects: Mapping[str, Any]) -> "ClientApp":
    """Called once in each Ray worker, with the objects that were passed to the Python API."""
    with suspend_garbage_collection():
        import client_app.handler  # noqa: F401
        from client_app.app import app
        from conf.typed import OBJECT_TARGETS

    _objects.update(objects)
    OBJECT_TARGETS.update(objects)
    return app


def get_handler(node_config: Mapping[str, object]) -> "RequestHandler":
    return (
        _get_simulation_handler()
        if _is_ray_worker()
        else _get_site_handler(tuple(node_config.items()))
    )


def _is_ray_worker() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@cache
def _get_simulation_handler() -> "RequestHandler":
    from client_app.handler import RequestHandler
    from transport.ray_store import create_state_store

    return RequestHandler(None, create_state_store)


@cache
def _get_site_handler(node_config: tuple[tuple[str, object], ...]) -> "RequestHandler":
    with suspend_garbage_collection():
        from client_app.handler import RequestHandler
        from client_app.site import create_site_from_node_config

    return RequestHandler(create_site_from_node_config(dict(node_config)))
