"""What a run produced: the input to its files, its report and its MLflow record."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from fuzzy_core.dataset.profiling import DatasetSummary
from fuzzy_core.evaluation.evaluation import EvaluationResult, Segment
from fuzzy_core.evaluation.metrics import TaskMetrics, pool_fold_metrics
from fuzzy_core.model.model import Model

Metrics = dict[str, float]

METRICS_WITH_STD = ("accuracy", "r2")  # Also reported with their standard deviation over folds.
SPLIT_DESCRIPTIONS = {
    "repeats": ", with repeated rows kept together",
    "group": ", split by group",
    "time": ", split by time",
}
LOSS_METRICS = ("log_loss", "deviance", "pinball_loss", "rmse")  # In order of precedence.


@dataclass(frozen=True)
class ScoredModel:
    """A model with its metrics on held-out rows."""

    model: Model
    assessment: TaskMetrics
    fit_metrics: Metrics

    @property
    def metrics(self) -> Metrics:
        return self.fit_metrics | self.assessment.to_dict()


@dataclass(frozen=True)
class ValidationResult:
    method: str = "none"  # Or "test" (data.test_path), "holdout" (fold 0 of the split) or "cross" (every fold).
    trials: Sequence[ScoredModel] = ()
    weight_column: str | None = None
    split_by: str = "rows"  # Or "repeats", "group" or "time".
    ceiling: Metrics | None = None  # The saved model's training scores, where the folds' are better than those.
    segments: Sequence[Segment] = ()  # Pooled over the folds.
    previous: Model | None = None  # The `start_from` model, whose rows no fold held out.

    @property
    def rows(self) -> int:
        return sum(trial.assessment.row_count for trial in self.trials)

    @property
    def scores(self) -> Metrics:
        if not self.trials:
            return {}
        scores = [trial.assessment.to_dict() for trial in self.trials]
        names = [name for name in METRICS_WITH_STD if len(scores) > 1 and all(name in score for score in scores)]
        deviations = {f"{name}_std": stdev(score[name] for score in scores) for name in names}
        averages = average_metrics(scores)
        if "ks" in averages:  # One cut-off for all folds, as in the report. The mean of per-fold maxima is biased.
            averages["ks"] = self.to_evaluation(self.trials[0].model).overall_metrics.to_dict()["ks"]
        return averages | deviations | {f"training_{name}": value for name, value in (self.ceiling or {}).items()}

    def to_evaluation(self, model: Model) -> EvaluationResult:
        """Pool the folds' metrics by the classes of `model`. The result has no per-rule statistics."""
        metrics = pool_fold_metrics(model, [(trial.model, trial.assessment) for trial in self.trials])
        return EvaluationResult(model, metrics, self.segments, self.weight_column is not None)

    def __str__(self) -> str:
        descriptions = {
            "test": f"{self.rows:,} test rows",
            "holdout": f"{self.rows:,} held-out rows",
            "cross": f"{len(self.trials)}-fold cross-validation",
        }
        return descriptions.get(self.method, "") + SPLIT_DESCRIPTIONS.get(self.split_by, "")


@dataclass(frozen=True)
class RunResult:
    summary: DatasetSummary
    metrics: Metrics
    validation: ValidationResult
    estimator: Any = None  # Fitted on every row. `evaluate` has none.

    @property
    def model(self) -> Model:
        """The saved model or, for `evaluate`, the fold model with the most classes."""
        if self.estimator is not None:
            return self.estimator.model_
        return max((trial.model for trial in self.validation.trials), key=lambda model: len(model.classes))

    @property
    def loss(self) -> float | None:
        """The held-out loss, if there is one."""
        return self.metrics[name] if (name := find_loss_name(self.metrics)) else None


def find_loss_name(metrics: Metrics) -> str | None:
    """Return the name of the held-out metric that training minimized."""
    names = [name for name in metrics if not name.startswith("training_")]
    return next((name for loss in LOSS_METRICS for name in names if name.endswith(loss)), None)


def average_metrics(metrics: Sequence[Metrics]) -> Metrics:
    """Average the metrics that every fold has."""
    return {name: fmean(fold[name] for fold in metrics) for name in metrics[0] if all(name in fold for fold in metrics)}
