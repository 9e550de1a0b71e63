"""The result type and the parameter types of all learners."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from msgspec import Meta

from fuzzy_core.callbacks import SearchLog
from fuzzy_core.dataset.messages import WarningMessage
from fuzzy_core.model.model import FittedPredictor

PositiveInt = Annotated[int, Meta(ge=1)]
NonNegativeInt = Annotated[int, Meta(ge=0)]
UnitFloat = Annotated[float, Meta(ge=0, le=1)]
MAX_CLASSES_FOR_FULL_SEARCH = 100


def get_default_generations(full_generations: int, class_count: int, min_generations: int = 0) -> int:
    """Scale `full_generations` down for many classes, since an evaluation's cost is quadratic in `class_count`."""
    return max(int(full_generations * min(MAX_CLASSES_FOR_FULL_SEARCH / class_count, 1) ** 2), min_generations)


def get_short_search_warnings(class_count: int, *user_generations: int | None) -> list[str]:
    """Return a warning if `get_default_generations` shortened a search whose `user_generations` is None."""
    if class_count <= MAX_CLASSES_FOR_FULL_SEARCH or None not in user_generations:
        return []
    share = (MAX_CLASSES_FOR_FULL_SEARCH / class_count) ** 2
    text = (
        f"With {class_count:,} classes, the searches ran for {share:.0%} of their usual generations. "
        "To search longer, set generations and selection_generations."
    )
    return [WarningMessage.from_text("short_search", text, classes=class_count)]


class FrontCandidate(NamedTuple):
    """A point on the Pareto front of accuracy and size, with its training scores."""

    predictor: FittedPredictor
    accuracy: float
    log_loss: float


@dataclass(frozen=True)
class Learned:
    predictor: FittedPredictor
    front: Sequence[FrontCandidate] = ()
    searches: Sequence[SearchLog] = ()
    notices: Sequence[str] = ()  # Warnings for the user, such as a dropped column.
