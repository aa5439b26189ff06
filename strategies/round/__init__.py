"""A round's rules and messages, for any algorithm and any compression. It does no I/O."""
