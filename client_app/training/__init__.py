"""Local optimisation. It imports neither Flower nor Hydra."""
