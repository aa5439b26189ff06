import pytest

from benchmarks.deployment.local import LocalDeployment


@pytest.fixture
def deployment(tmp_path):
    with LocalDeployment(tmp_path, "abc") as deployment:
        yield deployment


@pytest.fixture
def short_training():
    return ("local.epochs=1", "local.batch_size=100")
