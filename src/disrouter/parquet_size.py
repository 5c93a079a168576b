"""The size of a Parquet file's values once they are read, found without holding them all."""

from collections.abc import Collection, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

_BYTES_PER_VALUE = 8
_BATCH_ROWS = 64


def fits(path: Path, columns: Collection[str], most_bytes: int) -> bool:
    """Whether those columns take at most `most_bytes` in memory. It stops at the first excess."""
    file = pq.ParquetFile(path)
    nested = tuple(f"{name}." for name in columns)
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    chunks = [
        chunk
        for group in groups
        for chunk in map(group.column, range(group.num_columns))
        if chunk.path_in_schema in columns or chunk.path_in_schema.startswith(nested)
    ]
    total = _BYTES_PER_VALUE * sum(chunk.num_values for chunk in chunks)
    if max(total, sum(chunk.total_uncompressed_size for chunk in chunks)) > most_bytes:
        return False
    # That counted a text once however many rows repeat it, so the texts are measured too.
    for table in _compact_parts(path, [*columns], chunks):
        total += sum(_text_bytes(part) for column in table.columns for part in column.chunks)
        if total > most_bytes:
            return False
    return True


def _compact_parts(
    path: Path, columns: list[str], chunks: list[pq.ColumnChunkMetaData]
) -> Iterator[pa.Table]:
    """The file in parts that are small in memory, since a repeated text is held once."""
    # Arrow cannot do that for a delta-encoded column, so then each part has only a few rows.
    if any(encoding.endswith("_BYTE_ARRAY") for chunk in chunks for encoding in chunk.encodings):
        for batch in pq.ParquetFile(path).iter_batches(_BATCH_ROWS, columns=columns):
            yield pa.table(batch)
        return
    file = pq.ParquetFile(path, read_dictionary=[*{chunk.path_in_schema for chunk in chunks}])
    for group in range(file.num_row_groups):
        yield file.read_row_group(group, columns)


def _text_bytes(values: pa.Array) -> int:
    if isinstance(values, pa.DictionaryArray) and _is_text(values.dictionary):
        return pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0
    if isinstance(values, pa.StructArray):
        return sum(map(_text_bytes, values.flatten()))
    if pa.types.is_nested(values.type):
        return _text_bytes(values.values)
    return values.nbytes if _is_text(values) else 0


def _is_text(values: pa.Array) -> bool:
    return not pa.types.is_primitive(values.type) and not pa.types.is_decimal(values.type)
