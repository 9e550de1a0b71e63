"""Layouts and filters of the runs page, in the format of MLflow 3.19's UI. By default it shows no metric."""

import json
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any
from urllib.parse import quote, urlencode

from pipeline.tracking import tags

VIEW_TAG_PREFIX = "mlflow.sharedViewState."
RANKING_METRICS = ("auc", "accuracy", "r2")  # In order of precedence. Only a model of two classes has an AUC.
DEFAULT_RANKING_METRIC = "accuracy"
TABLE_COLUMNS = (*RANKING_METRICS, "log_loss", "rmse", "lines", "rules", "conditions", "fit_seconds")
CHECK_COLUMNS = ("score_psi", "max_psi", "drifted_columns", *RANKING_METRICS, "log_loss", "rmse", "rows")
CHART_GRID = {"columns": 2, "cardHeight": 440}  # The first row of charts fits a window 800 pixels high.
# Failed runs too, but neither a sweep's parent, a single fold nor a check of a saved model.
TRAINING_RUNS_FILTER = f"tags.`{tags.SUBDIRECTORY}` != '' and params.validation != ''"
# Scores compare only if they come from the same rows, target and validation.
COMPARABLE_RUN_KEYS = (("tag", tags.RESULT), ("param", "data.target"), ("tag", tags.FINGERPRINT))
# The metrics of a history run that are charted first, in order. The UI hides a chart that has no data.
HISTORY_METRICS = (
    *("monitor/max_psi", "monitor with reference/max_psi", "evaluate/r2", "evaluate/auc", "evaluate/accuracy"),
    *("monitor/score_psi", "monitor with reference/score_psi", "monitor/mean_score"),
    *("evaluate/rmse", "evaluate/log_loss"),
)


@dataclass(frozen=True)
class RunsView:
    title: str
    search_filter: str
    order_by: str  # Descending.
    layout: dict[str, Any]

    @property
    def key(self) -> str:
        return f"hedgerules-{sha256(self.title.encode()).hexdigest()[:12]}"

    def build_route(self, experiment_id: str) -> str:
        """Build the URL fragment that applies the filter and the order. Back and reload keep both."""
        query = {"searchFilter": self.search_filter, "orderByKey": self.order_by, "orderByAsc": "false"}
        return _build_runs_route(experiment_id, query)

    def build_saved_route(self, experiment_id: str) -> str:
        """Build the URL fragment that opens the saved view, once the experiment has the tag from `to_tag`."""
        return _build_runs_route(experiment_id, {"viewStateShareKey": self.key})

    def to_tag(self) -> tuple[str, str]:
        """Return the experiment tag that adds this view to the UI's Views menu."""
        state = self.layout | {"searchFilter": self.search_filter, "orderByKey": self.order_by, "orderByAsc": False}
        view = {"name": self.title, "createdAt": int(time.time() * 1000), "state": json.dumps(state)}
        return VIEW_TAG_PREFIX + self.key, json.dumps(view)


def _build_runs_route(experiment_id: str, query: dict[str, str]) -> str:
    query = query | {"compareRunsMode": "CHART", "workflowType": "machine_learning"}
    return f"#/experiments/{experiment_id}/runs?{urlencode(query, quote_via=quote)}"


def to_like_pattern(value: str) -> str:
    """Replace each quote and backslash, which a search filter cannot escape, with a wildcard."""
    return re.sub(r"['\\]", "_", value)


def format_equality_filter(key: str, value: str) -> str:
    pattern = to_like_pattern(value)
    return f"{key} {'=' if pattern == value else 'LIKE'} '{pattern}'"


def build_table_view(table: str | None = None, ranking_metric: str = DEFAULT_RANKING_METRIC) -> RunsView:
    """Build the view of the training runs on `table`, or on every table, best first."""
    axes = {"xaxis": {"key": "lines", "type": "METRIC"}, "yaxis": {"key": ranking_metric, "type": "METRIC"}}
    bar_metrics = dict.fromkeys([ranking_metric, "lines", *RANKING_METRICS, "fit_seconds"])
    charts: list[dict[str, Any]] = [
        *({"type": "BAR", "metricKey": name} for name in bar_metrics),
        {"type": "SCATTER", **axes},
    ]
    group_keys = COMPARABLE_RUN_KEYS if table else (("param", "table"), *COMPARABLE_RUN_KEYS)
    layout = _build_layout("Score, size and time", charts, TABLE_COLUMNS, group_keys, "FIRST_20_RUNS")
    conditions = [format_equality_filter("params.`table`", table)] if table else []
    title = f"Runs on {table}" if table else "Compare models"
    return RunsView(title, " and ".join([*conditions, TRAINING_RUNS_FILTER]), f"metrics.`{ranking_metric}`", layout)


def build_model_view(name: str | None = None) -> RunsView:
    """Build the view of the model `name`, or of every model: its history runs, then its checks, latest first."""
    time_axis = {"xAxisKey": "time", "useGlobalXaxisKey": False, "displayPoints": True, "lineSmoothness": 0}
    charts = [{"type": "LINE", "metricKey": key, **time_axis} for key in HISTORY_METRICS]
    layout = _build_layout("Drift and score over time", charts, CHECK_COLUMNS, (), "SHOW_ALL")
    key = f"tags.`{tags.MODEL_NAME}`"
    search_filter = format_equality_filter(key, name) if name else f"{key} != ''"
    return RunsView(f"{name or 'Models'} over time", search_filter, f"tags.`{tags.DATE}`", layout)


def _build_layout(
    title: str,
    charts: Sequence[dict[str, Any]],
    metrics: Sequence[str],
    group_keys: Sequence[tuple[str, str]],
    visible_runs: str,
) -> dict[str, Any]:
    section = "hedgerules"
    group_by_keys = [{"mode": mode, "groupByData": name} for mode, name in group_keys]
    return {
        "selectedColumns": [*(f"metrics.`{name}`" for name in metrics), f"tags.`{tags.ERROR}`"],
        "columnWidths": {"attributes.`Run Name`": 380},
        "groupBy": {"aggregateFunction": "max", "groupByKeys": group_by_keys} if group_keys else None,
        "useGroupedValuesInCharts": False,
        "runsHiddenMode": visible_runs,
        "hideEmptyCharts": True,
        "isAccordionReordered": True,  # Or the sections are sorted by name.
        "compareRunSections": [{"uuid": section, "name": title, "display": True, **CHART_GRID}],
        "compareRunCharts": [{"uuid": f"{section}{n}", "metricSectionId": section, **c} for n, c in enumerate(charts)],
    }


def build_experiment_tags() -> dict[str, str]:
    """Build the tags of a new experiment, with saved views of all tables and of all models."""
    kind = {"mlflow.experimentKind": "custom_model_development"}  # Or the UI opens on its page for language models.
    return dict(view.to_tag() for view in (build_table_view(), build_model_view())) | kind
