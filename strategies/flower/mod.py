"""`fedcams.mod`: the client's side of a round, around an app's own train and evaluate functions."""

import logging
import os
import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import torch
from flwr.app import Array, Context, Error, Message, RecordDict

from storage.client_state import DiskStateStore
from storage.tensor_file import DamagedFileError, read_tensors, write_tensors
from strategies.flower import optimizer
from strategies.flower.arrays import get_only_arrays
from strategies.flower.config import MOD_ERROR_PREFIX, StrategyConfig, unpack_initial_weights
from strategies.round import wire
from strategies.round.client import ClientProtocol, DecodedRequest, RequestRejectedError
from strategies.round.wire import Refused, Reply, Work
from transport.envelope import KEY, unwrap_frame, wrap_as_record

_STATE_RETENTION_SECONDS = 30 * 24 * 3600
_MISSING_CORRECTION = (
    "its optimiser took no corrected step. Add `fedcams.correct(optimizer, model)` right after "
    "the optimiser is made, inside the train function"
)


def mod(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    """A Flower client mod that decompresses downloads and compresses uploads.

    The app's train and evaluate functions see ordinary arrays. Put it first in `mods`. Messages
    from other strategies pass through unchanged. It keeps state in `$FLWR_HOME/fedcams-mod`.

    Example:
        app = ClientApp(mods=[fedcams.mod])
    """
    if re.search(r"privacy\.(epsilon|delta|max_total_epsilon)", repr(context.node_config)):
        raise RuntimeError(
            f"{MOD_ERROR_PREFIX} this node's config asks for differential privacy, which fedcams "
            "can't give an app's own training loop"
        )
    if not message.has_content() or KEY not in message.content:
        return call_next(message, context)
    work: Work = wire.unpack(unwrap_frame(message.content), Work)
    (request,) = work.requests
    try:
        config, protocol, frozen = _load_session(work, _get_state_directory(work, context))
        decoded = protocol.decode_request(request)
        content = RecordDict({k: record for k, record in message.content.items() if k != KEY})
        content[config.arrayrecord_key] = config.structure.build_record(
            decoded.model, decoded.buffers, frozen
        )
        message.content = content
        if request.lr is None:
            reply = call_next(message, context)
            if reply.has_error():
                return _mark_error(reply, message)
            return _attach_frame(reply, protocol.build_evaluation_reply(decoded, 0, {}))
        algorithm = protocol.context.algorithm
        run = optimizer.LocalRun(
            protocol.compute_correction(decoded),
            config.structure,
            algorithm.lr_sum_includes_momentum,
        )
        token = optimizer.current_run.set(run if algorithm.corrects_clients else None)
        try:
            reply = call_next(message, context)
        finally:
            optimizer.current_run.reset(token)
        if reply.has_error():
            return _mark_error(reply, message)
        return _attach_frame(reply, _compress_update(reply, config, protocol, decoded, run))
    except RequestRejectedError as rejection:
        logging.getLogger("flwr").warning(
            "fedcams.mod can't carry out this round's request: %s", rejection.cause
        )
        refused = Refused(request.state_id, rejection.cause)
        return _attach_frame(Message(RecordDict(), reply_to=message), refused)
    except Exception as error:
        raise RuntimeError(f"{MOD_ERROR_PREFIX} {type(error).__name__}: {error}") from error


def _compress_update(
    reply: Message,
    config: StrategyConfig,
    protocol: ClientProtocol,
    decoded: DecodedRequest,
    run: optimizer.LocalRun,
) -> Reply:
    """Take the trained arrays out of `reply`."""
    trained = get_only_arrays(reply.content)
    del reply.content[next(iter(reply.content.array_records))]
    if protocol.context.algorithm.corrects_clients and not run.lr_sum:
        if run.lr_sums:  # Every step had the rate 0, as in a warm-up.
            return Refused(decoded.request.state_id, "empty")
        return Refused(decoded.request.state_id, "failed", _MISSING_CORRECTION)
    vector, buffers = config.structure.split_record(trained)
    delta = vector - config.structure.round_vector(decoded.model)
    # The count of examples and the loss travel in the app's own MetricRecord.
    pending = protocol.compress_update(
        decoded,
        delta=delta,
        buffers=buffers,
        example_count=0,
        lr_sum=run.lr_sum or 1,
        lr_ratios=run.compute_lr_ratios(),
        loss=torch.zeros(()),
    )
    return protocol.build_replies([pending])[0]


def _mark_error(failure: Message, message: Message) -> Message:
    error = Error(failure.error.code, f"{MOD_ERROR_PREFIX} {failure.error.reason}")
    return Message(error, reply_to=message)


def _attach_frame(reply: Message, frame_reply: Reply) -> Message:
    reply.content[KEY] = wrap_as_record(bytes(wire.Frame(frame_reply)))
    return reply


def _get_state_directory(work: Work, context: Context) -> Path:
    home = Path(os.environ.get("FLWR_HOME") or Path.home() / ".flwr")
    return home / "fedcams-mod" / f"{work.digest.hex()}-{context.node_id}"


def _load_session(
    work: Work, directory: Path
) -> tuple[StrategyConfig, ClientProtocol, dict[str, Array]]:
    path = directory / "terms.safetensors"
    if work.session is None:
        try:
            tensors, metadata = read_tensors(path)
        except (FileNotFoundError, DamagedFileError):
            raise RequestRejectedError("no-session") from None
        config = msgspec.convert(metadata, StrategyConfig)
    else:
        config, initial_weights = (
            msgspec.json.decode(work.session.data, type=StrategyConfig),
            work.requests[0].initial_weights,
        )
        data = memoryview(initial_weights.data if initial_weights else b"")
        tensors, frozen_size = {}, config.structure.frozen_byte_count
        if frozen_size:
            tensors["frozen"] = torch.frombuffer(bytearray(data[:frozen_size]), dtype=torch.uint8)
        if len(data) > frozen_size:
            tensors["origin"] = unpack_initial_weights(data[frozen_size:], config.structure.layout)
        directory.mkdir(parents=True, exist_ok=True)
        write_tensors(path, tensors, msgspec.to_builtins(config))
        _remove_old_runs(directory.parent)
    os.utime(directory)
    frozen = config.structure.unpack_frozen(
        tensors["frozen"].numpy().data if "frozen" in tensors else b""
    )
    return (
        config,
        ClientProtocol(config.create_context(tensors.get("origin")), DiskStateStore(directory)),
        frozen,
    )


def _remove_old_runs(parent: Path) -> None:
    """A client never hears that a run is over, and a strategy can't continue one."""
    for directory in parent.iterdir():
        with suppress(FileNotFoundError):
            if time.time() - directory.stat().st_mtime > _STATE_RETENTION_SECONDS:
                shutil.rmtree(directory)
