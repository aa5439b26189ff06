"""Moving messages between the server and its nodes."""
