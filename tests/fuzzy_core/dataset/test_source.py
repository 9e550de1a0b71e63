import numpy as np
import pyarrow as pa
import pytest

from fuzzy_core.dataset.source import MAX_DICTIONARY_SIZE, ArrowSource, dictionary_encode_source, read_table


def encode_column(cells):
    return read_table(dictionary_encode_source(ArrowSource(pa.table({"x": cells})), ["x"]))["x"]


@pytest.mark.parametrize("string_type", [pa.string(), pa.large_string()])
def test_dictionary_encode_source_preserves_values(string_type):
    cells = pa.chunked_array([[], ["a", None, "é", "a"], ["", "b"]], string_type)
    encoded = encode_column(cells)
    assert pa.types.is_dictionary(encoded.type) and encoded.to_pylist() == cells.to_pylist()


@pytest.mark.parametrize("repeats", [1, 3])
def test_dictionary_encode_source_skips_high_cardinality(repeats):
    assert encode_column(np.arange(MAX_DICTIONARY_SIZE + 1).repeat(repeats).astype(str)).type == pa.string()
