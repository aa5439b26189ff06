"""The Flower `ClientApp`."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from client_app import handler_cache
from transport.envelope import unwrap_frame, wrap_frame
from transport.flwr_queue import shorten_queue_delay
from transport.ray_local import keep_flwr_run_local

keep_flwr_run_local()
shorten_queue_delay()
app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    handler = handler_cache.get_handler(context.node_config)
    response = handler.handle_request(unwrap_frame(message.content))
    return Message(wrap_frame(bytes(response)), reply_to=message)
