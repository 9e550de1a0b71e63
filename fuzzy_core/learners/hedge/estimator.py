"""The estimators for `learner=hedge` and `learner=hedge_regressor`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from fuzzy_core.callbacks import TrainingCallback
from fuzzy_core.dataset.dataset import Dataset
from fuzzy_core.errors import InputError
from fuzzy_core.estimators.base import RuleEstimator
from fuzzy_core.estimators.classifier import RuleClassifier
from fuzzy_core.estimators.regressor import RuleRegressor
from fuzzy_core.fuzzy_sets.partitions import MembershipShape
from fuzzy_core.learners.common.base import Learned, PositiveInt
from fuzzy_core.learners.hedge.fit import learn_hedge
from fuzzy_core.learners.hedge.params import ConditionCost, DiscoveryRate, HedgeSettings
from fuzzy_core.learners.hedge.target import ClassResponse, NumericResponse, Response, absorb_dataset_offsets
from fuzzy_core.model.model import Language, Model
from fuzzy_core.model.rule_base import LossName, RegressionTarget
from fuzzy_core.model.serialization import read_model


@dataclass(kw_only=True, repr=False, eq=False)
class _HedgeEstimator(HedgeSettings, RuleEstimator):
    """What the classifier and the regressor share.

    Parameters
    ----------
    max_lines : int, default=None
        The most lines to read: words of main effects, rows of pair tables and conditions of interaction rules. By
        default 100, or 260 with more than two classes.
    max_rules : int, default=None
        The most rules, where each word and each class with an effect is one. Setting it rules out pair tables.
    max_conditions : int, default=None
        The most conditions in one rule, by default 3. With 1, the model has main effects only.
    additive_columns : list of str, default=None
        Columns that may have a main effect, but never interact.
    false_discovery_rate : float, default=None
        The share of rules that may be due to chance. By default 0.05.
    condition_cost : float, default=None
        Multiplies what a line must gain to be kept. Below 1 the model is larger, and may hold more than
        `false_discovery_rate` of noise.
    effort : float, default=1.0
        From 0.25 to 16. More searches wider, longer and on more rows, for a better model of the same size.
    words : dict, default=None
        Your own words for a column, each with where it starts to hold and where it holds fully, as in ``{"sodium":
        {"low": [135, 130], "high": [145, 150]}}``. Training does not move them.
    monotone : dict, default=None
        For a column, the outcome that never grows less likely as it rises: a class, or "higher" or "lower" for a
        number.
    pinned : list of dict, default=None
        Rules that the model must keep, each like ``{"if": [["age", "is", "low"]], "then": "default"}``. A
        ``"weight"`` fixes the rule's weight.
    deleted : list of dict, default=None
        Rules that the model must not learn, written like `pinned`. Variants with other bounds or further conditions
        are banned too, unless the rule has ``"exact": True``. `edit_rules` adds the rules that it removes.
    start_from : str or path, default=None
        A saved model to retrain, changing only what the new rows pay for. Its exposure, offset and input columns, and
        its values of the settings that are None here carry over.
    new_columns : list of str, default=None
        With `start_from`, columns to learn from although they were not inputs of that model.
    shape : {"trapezoid", "s", "triangle"}, default=None
        How a word fades. The default, "trapezoid", is the easiest to check by hand.
    population : int, default=8
        The sets of fuzziness measures that each generation of the genetic search tries.
    generations : int, default=4
        Of the genetic search, at `effort=1`. 0 keeps the words where the algebra's default measures put them.
    optimiser : {"genetic", "swarm"}, default="genetic"
        How the search varies the fuzziness measures.
    search_rows : int, "auto" or "all", default="auto"
        The sample from which Hessians are estimated. "all" also runs every round of a large table on all rows.
    search_rules : int, default=None
        The interaction rules that each round of selection is offered.
    search_conditions : int, default=3
        The most conditions in a rule before the genetic search.
    language : {"en", "vi"}, default=None
        The language in which rules and explanations are printed. By default "en".
    n_jobs : int, default=None
        Threads in this process, with -1 for every core. The model is the same for any number.
    """

    # None means the value of the `start_from` model, or else the one in `fallback_settings`.
    max_conditions: PositiveInt | None = None  # type: ignore[assignment]
    condition_cost: ConditionCost | None = None  # type: ignore[assignment]
    false_discovery_rate: DiscoveryRate | None = None  # type: ignore[assignment]
    shape: MembershipShape | None = None  # type: ignore[assignment]
    language: Language | None = None  # type: ignore[assignment]
    start_from: str | None = None
    new_columns: list[str] | None = None

    fallback_settings: ClassVar[Mapping[str, Any]] = {
        name: getattr(HedgeSettings, name)
        for name in ("max_conditions", "condition_cost", "false_discovery_rate", "shape")
    } | {"language": "en"}

    def read_previous_model(self) -> Model | None:
        if self.start_from is None:
            return None
        path = Path(self.start_from)
        model = read_model(path / "model.json" if path.is_dir() else path)
        if not model.learner.startswith("hedge"):
            raise InputError(f"start_from needs a model that hedge trained, and this one is {model.learner}'s.")
        if model.is_regression != self.is_regression:
            held = "a number" if model.is_regression else "classes"
            raise InputError(f"start_from is a model of {held}, which {self.learner} cannot start from.")
        return model

    def _prepare_response(self, data: Dataset, settings: Mapping[str, Any]) -> tuple[Dataset, Response]:
        raise NotImplementedError

    def _learn_from(
        self, previous: Model | None, settings: Mapping[str, Any], data: Dataset, monitor: TrainingCallback
    ) -> Learned:
        own = HedgeSettings(**{field.name: settings[field.name] for field in fields(HedgeSettings)})
        return learn_hedge(*self._prepare_response(data, settings), own, previous, monitor)


@dataclass(kw_only=True, repr=False, eq=False)
class HedgeRuleClassifier(_HedgeEstimator, RuleClassifier):
    """A scorecard in hedge-algebra words: a table of odds for each column, and a few interactions.

    Parameters
    ----------
    conformal_by_class : bool, default=None
        Whether `conformal_level` holds within each class, and not only over all rows. By default False.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True, as_frame=True)
    >>> model = HedgeRuleClassifier(max_lines=20).fit(X, y)
    >>> model.predict(X[:2])
    array([0, 0])
    """

    learner = "hedge"
    fallback_settings: ClassVar[Mapping[str, Any]] = {**_HedgeEstimator.fallback_settings, "conformal_by_class": False}

    conformal_by_class: bool | None = None  # type: ignore[assignment]

    def _prepare_response(self, data: Dataset, settings: Mapping[str, Any]) -> tuple[Dataset, Response]:
        return data, ClassResponse.from_dataset(data)


@dataclass(kw_only=True, repr=False, eq=False)
class HedgeRuleRegressor(_HedgeEstimator, RuleRegressor):
    """A rating table in hedge-algebra words: a table of effects for each column, and a few interactions.

    Parameters
    ----------
    loss : {"squared_error", "poisson", "gamma", "tweedie", "quantile"}, default=None
        With "squared_error", the default, or "quantile" a rule adds to the target. With "poisson", for counts,
        "gamma", for amounts above zero, or "tweedie", for amounts that are often zero, it multiplies it.
    power : float, default=None
        For ``loss="tweedie"``, between 1 (Poisson) and 2 (gamma). By default 1.5.
    quantile : float, default=None
        For ``loss="quantile"``, the share of the targets that should lie below the prediction. By default 0.5.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    >>> model = HedgeRuleRegressor(max_lines=20).fit(X, y)
    >>> model.predict(X[:2]).shape
    (2,)
    """

    learner = "hedge_regressor"
    fallback_settings: ClassVar[Mapping[str, Any]] = {
        **_HedgeEstimator.fallback_settings,
        "loss": "squared_error",
        "quantile": 0.5,
        "power": 1.5,
    }

    loss: LossName | None = None
    quantile: Annotated[float, Meta(gt=0, lt=1)] | None = None
    power: Annotated[float, Meta(gt=1, lt=2)] | None = None

    def _prepare_response(self, data: Dataset, settings: Mapping[str, Any]) -> tuple[Dataset, Response]:
        assert data.target
        quantile = float(settings["quantile"]) if settings["loss"] == "quantile" else None
        power = float(settings["power"]) if settings["loss"] == "tweedie" else None
        exposure, offset, notation = data.target.exposure, data.target.offset, data.target.notation
        target = RegressionTarget(
            settings["loss"], quantile, exposure, notation.unit, notation.unit_first, power, offset
        )
        data = absorb_dataset_offsets(data, target)
        return data, NumericResponse.from_dataset(data, target)
