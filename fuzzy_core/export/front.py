"""Tabulate the models of a Pareto front: each one's size and its scores on the training rows."""

from collections.abc import Mapping

from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.export.markup import Block, Paragraph, Table
from fuzzy_core.model.model import Model

METRIC_ABBREVIATIONS = {"auc": "AUC", "ks": "KS", "r2": "R²", "rmse": "RMSE", "mae": "MAE"}
REGRESSION_LOSSES = ("poisson_deviance", "gamma_deviance", "tweedie_deviance", "pinball_loss")
FRONT_METRIC_FORMATS = {"accuracy": ".1%", "auc": ".3f", "log_loss": ".4f", "r2": "z.3f"}
FRONT_METRIC_FORMATS |= dict.fromkeys(REGRESSION_LOSSES, "#,.5g")


def format_front_file_name(index: int, model: Model) -> str:
    return f"{index:02}-rules_{model.n_rules}-conditions_{model.n_conditions}-lines_{model.n_lines}.json"


def get_training_scores(model: Model) -> dict[str, float]:
    """Return the scores on the training rows, without those that a later threshold or cost matrix has changed."""
    if not (reference := model.reference):
        return {}
    stale = () if reference.decision == model.decision else ("accuracy", "balanced_accuracy")
    return {name: score for name, score in reference.training_scores.items() if name not in stale}


def build_front_blocks(
    models: Mapping[str, Model], selected: Model | None = None, language: str | None = None
) -> list[Block]:
    """Return a table of `models`, which are keyed by file name, from the shortest. It marks the `selected` one."""
    formatter = ModelFormatter(next(iter(models.values())), language)
    translate, scores = formatter.format_message, {name: get_training_scores(model) for name, model in models.items()}
    metrics = [metric for metric in FRONT_METRIC_FORMATS if all(metric in values for values in scores.values())]
    rows = [
        [
            *map(formatter.format_number, (model.n_lines, len(model.used_columns))),
            *(formatter.format_number(scores[name][metric], FRONT_METRIC_FORMATS[metric]) for metric in metrics),
            translate("This model") if selected and model.predictor == selected.predictor else name,
        ]
        for name, model in sorted(models.items(), key=lambda item: item[1].n_lines)
    ]
    headers = [METRIC_ABBREVIATIONS.get(metric) or translate(metric) for metric in metrics]
    headers = [translate("Lines"), translate("Columns"), *headers, translate("File")]
    return [Table(headers, rows, "r" * (len(headers) - 1) + "l"), Paragraph(translate("front key"))]
