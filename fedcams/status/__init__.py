"""`fedcams status`. It reads only small files and the end of metrics.jsonl, without PyTorch."""
