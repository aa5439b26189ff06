"""A frame inside a Flower message.

Flower makes one request for each array and record on each hop, so a frame is a single uint8 array.
"""

from flwr.app import Array, ArrayRecord, Error, RecordDict
from flwr.common.constant import ErrorCode

from compression.errors import WireError

KEY = "fedcams"


def wrap_as_record(frame: bytes) -> ArrayRecord:
    return ArrayRecord({KEY: Array(dtype="uint8", shape=(len(frame),), stype="raw", data=frame)})


def wrap_frame(frame: bytes) -> RecordDict:
    return RecordDict({KEY: wrap_as_record(frame)})


def is_app_exception(error: Error) -> bool:
    return bool(error.code == ErrorCode.CLIENT_APP_RAISED_EXCEPTION)


def unwrap_frame(content: RecordDict) -> bytes:
    record = content.get(KEY)
    if not isinstance(record, ArrayRecord) or KEY not in record:
        raise WireError("the message holds no fedcams frame")
    return record[KEY].data
