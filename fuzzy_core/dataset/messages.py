"""Warning messages about a fit, and hints for fixing a table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

MAX_LISTED_COLUMNS = 60


class ErrorHints(NamedTuple):
    exclude_column: str
    select_columns: str
    make_categorical: str
    change_target: str
    use_regressor: str
    use_classifier: str
    group_rows: str


# For the command line and `pipeline.train`, which take the same settings.
CONFIG_HINTS = ErrorHints(
    exclude_column="leave it out (data.ignore)",
    select_columns="use data.ignore",
    make_categorical="name it in data.categorical",
    change_target="name another column (data.target)",
    use_regressor="To predict a number, use learner=hedge_regressor.",
    use_classifier="For classes, use a classifier such as learner=hedge.",
    group_rows="name it in data.group",
)
ESTIMATOR_HINTS = ErrorHints(
    exclude_column="leave it out of X",
    select_columns="leave columns out of X",
    make_categorical="give it the category type in X",
    change_target="pass another column as y",
    use_regressor="To predict a number, use HedgeRuleRegressor.",
    use_classifier="For classes, use a classifier such as HedgeRuleClassifier.",
    group_rows="hold rows back by it yourself, and pass them to calibrate",
)


class WarningMessage(str):
    """An English message that keeps its `key` and `params`, so that a report can translate it."""

    key: str
    params: dict[str, Any]

    @classmethod
    def from_text(cls, key: str, text: str, **params: Any) -> WarningMessage:
        message = cls(text)
        message.key = key
        message.params = params
        return message


def format_list(items: Sequence[str], max_items: int = MAX_LISTED_COLUMNS) -> str:
    return ", ".join(items[:max_items]) + (f" and {len(items) - max_items:,} more" if len(items) > max_items else "")


def format_quoted_list(names: Sequence[str], max_items: int = MAX_LISTED_COLUMNS) -> str:
    return format_list([repr(name) for name in names], max_items)


def format_row_count(row_count: int) -> str:
    return f"{row_count:,} row" + "s" * (row_count != 1)
