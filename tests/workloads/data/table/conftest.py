import pytest

from workloads.data.table.options import ReadOptions
from workloads.data.table.reading import read_table


@pytest.fixture
def read(tmp_path):
    def read_content(content, **options):
        (path := tmp_path / "t.csv").write_bytes(content.encode())
        return read_table(path, ["label"], ["label"], ReadOptions(**options))

    return read_content
