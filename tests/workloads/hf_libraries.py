"""The optional Hugging Face libraries. Importing this module skips a test file without them."""

import pytest

from workloads.hub import import_datasets, import_transformers

try:
    transformers, (datasets, _) = import_transformers(), import_datasets()
except RuntimeError:
    pytest.skip("needs the hf extra", allow_module_level=True)


@pytest.fixture(autouse=True)
def block_network(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("socket.getaddrinfo", lambda host, *_, **__: pytest.fail(f"asked {host}"))
