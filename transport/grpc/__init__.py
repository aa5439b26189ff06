"""Flower's gRPC Fleet API: an embedded SuperLink, and a resident node's connection to one."""
