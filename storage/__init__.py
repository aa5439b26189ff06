"""Files that survive a crash: tensor files, and the state of clients."""
