"""A federation on separate machines: its kits, its server and its nodes."""
