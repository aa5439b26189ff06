"""The peer: Flower's SecAgg+ workflow and mod, in one process and with clients that don't train."""

import copy
import logging
import time
from collections.abc import Iterable

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.compat.common.recorddict_compat import arrayrecord_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.server.workflow.default_workflows import (
    default_fit_workflow,
    default_init_params_workflow,
)
from flwr.supercore.task_identity import TaskIdentity

_STEP = 0.25


class _Client(NumPyClient):
    def fit(self, parameters: list[np.ndarray], config: dict) -> tuple[list, int, dict]:
        return [array + np.float32(_STEP) for array in parameters], 500, {}


class _DirectGrid:
    """It has no transport, which would add more to Flower's time than to ours."""

    def __init__(self, app: ClientApp, site_count: int) -> None:
        self._app = app
        self.contexts = {node: _create_context(node) for node in range(2, 2 + site_count)}

    def send_and_receive(self, messages: Iterable[Message], **_: object) -> list[Message]:
        replies = []
        for message in messages:
            message.content = copy.deepcopy(message.content)  # The mod changes it.
            replies.append(self._app(message, self.contexts[message.metadata.dst_node_id]))
        return replies


def _create_context(node: int) -> Context:
    return Context(run_id=1, node_id=node, node_config={}, state=RecordDict(), run_config={})


def measure_round(shapes: list[tuple[int, ...]], site_count: int, share_count: int | None) -> float:
    """Return the CPU seconds of a FedAvg round. Without `share_count`, it has no SecAgg+."""
    logging.getLogger("flwr").setLevel(logging.ERROR)
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    app = ClientApp(lambda context: _Client().to_client(), [secaggplus_mod] if share_count else [])
    grid = _DirectGrid(app, site_count)
    initial = ndarrays_to_parameters([np.zeros(shape, np.float32) for shape in shapes])
    context = LegacyContext(_create_context(1), ServerConfig(1), FedAvg(initial_parameters=initial))
    for node in grid.contexts:
        context.client_manager.register(GridClientProxy(node, grid, 1))
    context.state.config_records[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: 1})
    default_init_params_workflow(grid, context)
    workflow = default_fit_workflow
    if share_count:
        workflow = SecAggPlusWorkflow(share_count, share_count // 2 + 1)
    start = time.process_time()
    workflow(grid, context)
    seconds = time.process_time() - start
    result = arrayrecord_to_parameters(context.state.array_records[MAIN_PARAMS_RECORD], True)
    np.testing.assert_allclose(parameters_to_ndarrays(result)[0], _STEP, atol=1e-3)
    return seconds
