"""The server's view of its clients: presence, batching and timeouts."""
