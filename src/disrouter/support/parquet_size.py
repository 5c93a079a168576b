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
    chunks = _column_chunks(file.metadata, columns)
    total = _BYTES_PER_VALUE * sum(chunk.num_values for chunk in chunks)
    uncompressed = sum(chunk.total_uncompressed_size for chunk in chunks)
    if max(total, uncompressed) > most_bytes:
        return False
    # That counted a text once however many rows repeat it, so the texts are measured too.
    for table in _compact_parts(path, list(columns), chunks):
        for column in table.columns:
            total += sum(_text_bytes(part) for part in column.chunks)
        if total > most_bytes:
            return False
    return True


def _column_chunks(
    metadata: pq.FileMetaData, columns: Collection[str]
) -> list[pq.ColumnChunkMetaData]:
    """What the file's footer says of these columns, and of those nested in them."""
    nested = tuple(f"{name}." for name in columns)
    chunks = []
    for group_index in range(metadata.num_row_groups):
        group = metadata.row_group(group_index)
        for column_index in range(group.num_columns):
            chunk = group.column(column_index)
            if chunk.path_in_schema in columns or chunk.path_in_schema.startswith(nested):
                chunks.append(chunk)
    return chunks


def _compact_parts(
    path: Path, columns: list[str], chunks: list[pq.ColumnChunkMetaData]
) -> Iterator[pa.Table]:
    """The file in parts that are small in memory, since a repeated text is held once."""
    # Arrow cannot do that for a delta-encoded column, so then each part has only a few rows.
    if any(encoding.endswith("_BYTE_ARRAY") for chunk in chunks for encoding in chunk.encodings):
        for batch in pq.ParquetFile(path).iter_batches(_BATCH_ROWS, columns=columns):
            yield pa.table(batch)
        return
    leaves = {chunk.path_in_schema for chunk in chunks}
    file = pq.ParquetFile(path, read_dictionary=list(leaves))
    for group in range(file.num_row_groups):
        yield file.read_row_group(group, columns)


def _text_bytes(values: pa.Array) -> int:
    if isinstance(values, pa.DictionaryArray) and _is_text(values.dictionary):
        lengths = pc.binary_length(values.dictionary).take(values.indices)
        return pc.sum(lengths).as_py() or 0
    if isinstance(values, pa.StructArray):
        return sum(map(_text_bytes, values.flatten()))
    if pa.types.is_nested(values.type):
        return _text_bytes(values.values)
    if _is_text(values):
        return int(values.nbytes)
    return 0


def _is_text(values: pa.Array) -> bool:
    return not pa.types.is_primitive(values.type) and not pa.types.is_decimal(values.type)
