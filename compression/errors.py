"""Errors in received data."""


class WireError(ValueError):
    """Received bytes are invalid. If a codec's `decode` raises it, that reply is left out."""


class ChecksumMismatchError(ValueError):
    """The client could not rebuild the model that the server published."""
