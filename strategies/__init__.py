"""The algorithms, one to a file, and the protocol of a round that runs any of them."""
