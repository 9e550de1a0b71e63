"""Default LightGBM from Parquet parts to a saved model: python -m benchmarks.scale_lightgbm TABLE MODEL THREADS"""

import sys
from pathlib import Path

import lightgbm
import numpy as np
import pyarrow as pa
from pyarrow import parquet


def to_feature_matrix(table: pa.Table) -> np.ndarray:
    return np.column_stack([column.to_numpy() for column in table.drop_columns("class").columns])


def read_dataset(directory: Path) -> lightgbm.Dataset:
    """Read one float32 copy of the table, which LightGBM frees once it has binned it."""
    blocks, labels = [], []
    for file in sorted(directory.iterdir()):
        part = parquet.read_table(file)
        blocks.append(to_feature_matrix(part))
        labels.append(part["class"].to_numpy().astype(np.float32))
    return lightgbm.Dataset(blocks, np.concatenate(labels))


if __name__ == "__main__":
    table, model, threads = sys.argv[1:]
    settings = {"objective": "multiclass", "num_class": 3, "num_threads": int(threads), "verbose": -1}
    lightgbm.train(settings, read_dataset(Path(table))).save_model(model)
