"""The content of a message, which is serialized only if the message leaves the process."""

from abc import ABC, abstractmethod

Bytes = bytes | memoryview


class Payload(ABC):
    """Compressed data whose tensors stay on their device. It is immutable."""

    has_closed_form_size = True
    """False if `byte_count` has to run the entropy coder."""

    @property
    @abstractmethod
    def byte_count(self) -> int:
        """The exact length of `serialize()`."""

    @abstractmethod
    def serialize(self) -> Bytes: ...


def serialize_payload(data: Payload | Bytes) -> Bytes:
    return data.serialize() if isinstance(data, Payload) else data
