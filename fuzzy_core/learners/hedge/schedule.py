"""Which rows each round of the search uses.

A large table's first rounds run on a weighted sample, which grows whenever the model's weakest line is not clearly
significant in it. The last round runs on every row, and so may drop or add any feature.
"""

from dataclasses import replace

from fuzzy_core.learners.hedge.params import TUNING
from fuzzy_core.learners.hedge.table import BinnedTable
from fuzzy_core.learners.hedge.task import Residuals, Task

SAMPLE_GROWTH = 4
PROPOSAL_SHARE = 0.5  # Of a level's rows: the least on which interactions are proposed.
MAX_CASE_GROWTH = 4  # Of `size_factor` times the outputs, for the sample on which rules are checked.
MAX_SAMPLE_SHARE = 0.5  # Of the stored rows. A larger sample would save too little.


class SampleSchedule:
    def __init__(self, task: Task, residuals: Residuals) -> None:
        """`residuals` are those of the intercept alone on every row."""
        self.task, self._residuals = task.distribute(), residuals
        self._samples: dict[float, BinnedTable] = {}
        size_factor = min(task.size_factor, max(MAX_CASE_GROWTH / task.loss.output_count, 1))
        if size := self._get_size(0, size_factor):
            self.task = replace(self.task, case_table=self._get_sample(size))

    def _get_size(self, level: int, size_factor: float) -> float | None:
        """Return the rows of a level's sample, or None for all of them."""
        task = self.task
        if task.settings.search_rows == "all" or task.constraints.previous:
            return None
        size = TUNING.sample_rows * (task.settings.effort * size_factor) ** 0.5 * SAMPLE_GROWTH**level
        size *= min(task.loss.output_count, 4) ** 0.5
        return size if size <= MAX_SAMPLE_SHARE * task.table.stored_rows else None

    def _get_sample(self, size: float) -> BinnedTable:
        if size not in self._samples:
            task = self.task
            sampling = self._residuals.create_sampling(size / task.loss.output_count, task.row_count)
            self._samples = {size: task.table.draw_sample(sampling._replace(mean_rate=size / task.row_count))}
        return self._samples[size]

    def get_task(self, level: int, is_last: bool) -> Task:
        """Return the task on the sample of this `level`, or on every row."""
        size = self._get_size(level, self.task.size_factor)
        table = self._get_sample(size) if size and not is_last else self.task.table
        return replace(self.task, table=table, proposal_rows=PROPOSAL_SHARE * (size or table.stored_rows))
