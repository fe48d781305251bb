import pyarrow as pa
import pyarrow.parquet
import pytest

from kauldron_lite.data.loaders import Table


@pytest.fixture
def table(tmp_path):
    def write(content, name="t.csv", **options):
        if isinstance(content, dict):
            pa.parquet.write_table(pa.table(content), tmp_path / (name := "t.parquet"))
        else:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Table(tmp_path / name, **options)

    return write
