"""Score a table with a saved model.

  hedgerules predict model=out/model.json data.path=new.csv output=scored.csv
  hedgerules predict model=models:/credit/3 data.path=parts/ keep=[id] output=scored/
  hedgerules predict model=out/model.json data.path=new.csv reasons=4 points=true output=scored.csv

Writes one row for each input row, in order: the `keep` columns, `prediction`, `p_<class>` for each class, and
`covered`, which is false where the model cannot judge the row: no rule fires, or a scorecard meets a blank or a
category of a kind that training never saw. A numeric target has `prediction`, any interval's `lower` and `upper`, and
`covered`. `points=true` adds the whole `points` of a two-class scorecard. `reasons=4` adds `reason_1` to `reason_4`:
the columns that speak most for the row's decision, in words. Columns are matched by name. `model` is a file or a URI,
such as s3://..., runs:/ or models:/.

`output` is a .csv or .parquet file, or a directory, and may be a URI too. In a directory, each thread or actor writes
its own Parquet parts, whose names sort in the order of the input rows. The parts appear only when all are complete.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain

import pyarrow as pa

from fuzzy_core.errors import InputError
from fuzzy_core.explanation.reason_codes import ReasonCoder
from fuzzy_core.model.model import Model
from fuzzy_core.model.points import PointsCard
from pipeline.config.command_line import parse_settings
from pipeline.config.schema import EngineSettings, TrackingSettings
from pipeline.console import log_warnings
from pipeline.data import DataSettings, ScoringReader, TablePart, TablePlan, create_scoring_reader, plan_table
from pipeline.data.storage import Location
from pipeline.data.writing import PartDirectory, is_directory_output, open_table_writer, resolve_table_output
from pipeline.distributed.engine import Engine, EngineManager
from pipeline.model_io import load_model
from pipeline.progress import ProgressReporter, log_compilation
from pipeline.scoring import ScoredBatch, ScoringDiagnostics, build_output_schema, score_batch

PREDICT_PART_ROWS = 500_000  # Rows per task, and per file in a directory of parts.
MAX_COMPRESSED_PARTS = 16  # Each part of a compressed text file decompresses all that precedes it.


@dataclass(kw_only=True)
class Settings:
    model: str
    data: DataSettings
    output: str
    keep: list[str] = field(default_factory=list)
    reasons: int = 0
    points: bool = False
    engine: EngineSettings
    tracking: TrackingSettings


def main(arguments: Sequence[str]) -> None:
    settings = parse_settings(Settings, arguments)
    if not settings.data.path:
        raise InputError("predict needs data.path=, the table to score.")
    model = load_model(settings.model, settings.tracking)
    coder = ReasonCoder(model, settings.reasons) if settings.reasons else None
    card = PointsCard(model) if settings.points else None
    plan = plan_table(settings.data)
    output: PartDirectory | Location
    if is_directory_output(settings.output):
        output = PartDirectory.from_output(settings.output, plan)
    else:
        output = resolve_table_output(settings.output, plan)
    totals = ScoringDiagnostics()
    with log_compilation(), EngineManager() as engines, closing(ProgressReporter()) as progress:
        column_count = len(model.used_columns) + len(settings.keep)
        engine = engines.select_engine(settings.engine, plan.estimated_rows, column_count, streamed=True)
        shards = engine.create_shards(plan.split_into_parts(engine.shard_count))
        scorer = PartScorer(create_scoring_reader(plan, model, settings.keep, shards), model, coder, card)
        if isinstance(output, PartDirectory):
            results = _write_parts(engine, plan, scorer, output)
        else:
            results = _write_file(engine, plan, scorer, output)
        with closing(results):
            for diagnostics in results:
                totals += diagnostics
                progress.report_progress("Rows scored", totals.rows, max(plan.estimated_rows, totals.rows))
    log_warnings([*plan.warnings, *totals.iter_warnings()])
    print(f"Scored {totals.rows:,} rows into {Location.from_path(settings.output)}.")


@dataclass(frozen=True)
class PartScorer:
    """Picklable scorer of any part of one table."""

    reader: ScoringReader
    model: Model
    coder: ReasonCoder | None
    card: PointsCard | None

    def build_schema(self) -> pa.Schema:
        return build_output_schema(self.model, self.reader.passthrough_schema, self.coder, self.card)

    def iter_batches(self, part: TablePart) -> Iterator[ScoredBatch]:
        empty_counts: list[int] = []
        for inputs, keep in self.reader.read_batches(part, empty_counts):
            yield score_batch(self.model, inputs, keep, self.coder, self.card)
        if any(empty_counts):
            yield pa.RecordBatch.from_pylist([], self.build_schema()), ScoringDiagnostics(empty_rows=sum(empty_counts))


def _count_parts(plan: TablePlan) -> int:
    return max(1, math.ceil(plan.estimated_rows / PREDICT_PART_ROWS))


def _is_compressed(plan: TablePlan) -> bool:
    return any(file.compression for file in plan.source_files)


def _write_file(engine: Engine, plan: TablePlan, scorer: PartScorer, output: Location) -> Generator[ScoringDiagnostics]:
    """Write all rows through this process, in order, and yield the diagnostics of each batch."""
    if engine.name == "local" and (engine.shard_count == 1 or _is_compressed(plan)):
        batches = scorer.iter_batches(plan.split_into_parts(1)[0])
    else:
        parts = plan.split_into_parts(max(engine.shard_count, _count_parts(plan)))
        batches = chain.from_iterable(engine.map_parts(_score_part, parts, scorer))
    with open_table_writer(output, scorer.build_schema()) as write:
        for batch, diagnostics in batches:
            write(batch)
            yield diagnostics


def _score_part(part: TablePart, scorer: PartScorer) -> list[ScoredBatch]:
    return list(scorer.iter_batches(part))


def _write_parts(
    engine: Engine, plan: TablePlan, scorer: PartScorer, directory: PartDirectory
) -> Generator[ScoringDiagnostics]:
    """Have the workers write the parts, and yield the diagnostics of each. The files do not depend on the engine."""
    scorer.build_schema()  # Rejects a clash of column names.
    count = _count_parts(plan)
    if _is_compressed(plan):
        count = min(count, max(len(plan.source_files), MAX_COMPRESSED_PARTS))
    with directory.stage_parts(count):
        yield from engine.map_parts(_write_part, enumerate(plan.split_into_parts(count)), scorer, directory)


def _write_part(
    indexed_part: tuple[int, TablePart], scorer: PartScorer, directory: PartDirectory
) -> ScoringDiagnostics:
    index, part = indexed_part
    totals = ScoringDiagnostics()
    with directory.open_part(index, scorer.build_schema()) as write:
        for batch, diagnostics in scorer.iter_batches(part):
            write(batch)
            totals += diagnostics
    return totals
