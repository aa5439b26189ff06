"""The Flower `ServerApp`: rounds, evaluation, checkpoints and the run directory."""
