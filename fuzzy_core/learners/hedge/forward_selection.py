"""A round of local search: propose features, select among them, and fit the weights."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from fuzzy_core.learners.hedge.candidates import CandidateGenerator
from fuzzy_core.learners.hedge.params import TUNING
from fuzzy_core.learners.hedge.selection import Pool, PoolSums, Selector
from fuzzy_core.learners.hedge.solver import fit_weights, invert_hessians
from fuzzy_core.learners.hedge.task import Residuals, Task
from fuzzy_core.learners.hedge.terms import Design, Feature, Individual, Kind, Term, collect_tables, list_knots

ROUND_PASSES = 4  # Over the rows, for the weights. Several outputs take twice as many.
MAX_HESSIAN_CELLS = 10_000_000  # Of a pool, over all outputs, unless that leaves fewer than MIN_CANDIDATES.
MIN_CANDIDATES = 30
REPAIR_SLACK = 0.01  # The share of the loss that a round may give up to replace a rule that no longer reads true.
MIN_GROWTH = 0.08  # Of `max_lines` in a round. While the model grows by this much, its sample need not.
OFFERED_SHARES = 1.0, 0.5, 0.5, 0.25, 0.1  # Of the candidates, in each attempt at a selection.
EXPECTED_SHARE = 0.6  # Of the predicted fall in loss. A fit that is short of it gets more passes.
ROUND_TOLERANCE = 1e-4  # The share of the loss that a further pass must promise.


class SearchState(NamedTuple):
    individual: Individual
    loss: float
    ridges: tuple[float, float]  # The strengths for main effects and for interactions, in units of the loss.
    line_price: float  # The deviance that a line must explain in any model.
    shadow_price: float  # What a line must explain to displace another from this one.
    sample_level: int = 0  # Of the sample that the next round takes. See `SampleSchedule`.


def run_round(
    task: Task,
    state: SearchState,
    max_conditions: int,
    free_words: bool,
    rng: np.random.Generator,
    size_share: float = 1.0,
) -> SearchState:
    """Return a better state, or else the same. The model may take `size_share` of the limits on lines and rules.

    With `max_conditions` 0, nothing is proposed.
    """
    residuals = task.compute_residuals(state.individual)
    residuals = residuals._replace(individual=_rebase_main_effects(task, state.individual, rng))
    generator = CandidateGenerator(task, residuals, state.shadow_price, free_words)
    candidates = generator.propose_main_effects() if max_conditions else []
    if max_conditions > 1:
        interactions, new_tables = generator.propose_interactions(max_conditions, rng)
        residuals = residuals._replace(individual=_assign_tables(task, residuals.individual, new_tables))
        candidates += interactions
    capacity = int(np.sqrt(MAX_HESSIAN_CELLS / task.loss.output_count)) - len(residuals.individual.features)
    if len(candidates) > (capacity := max(capacity, MIN_CANDIDATES)):
        candidates = [candidates[index] for index in rng.permutation(len(candidates))[:capacity]]
    ridges = estimate_ridges(task, residuals)
    sums = PoolSums.collect(task, residuals, candidates)
    arguments = residuals, ridges, state.line_price, size_share, task.main_covariances
    (selection,) = task.map_items(_select_features, [sums], *arguments)
    individual, loss = selection.fit_weights(task, ROUND_TOLERANCE * residuals.loss)
    penalty = selection.size_penalty + _compute_ridge_penalty(individual.weights, selection.ridge)
    if loss + penalty >= selection.max_objective:
        individual, loss = residuals.individual, residuals.loss
    growth = task.space.count_lines(individual.features) - task.space.count_lines(state.individual.features)
    needs_rows = (
        max_conditions >= task.settings.max_conditions
        and growth <= MIN_GROWTH * task.max_lines
        and selection.shadow_price <= TUNING.min_sample_gain * residuals.dispersions.mean()
    )
    return state._replace(
        individual=_assign_tables(task, individual, []),
        loss=loss,
        ridges=ridges,
        shadow_price=selection.shadow_price,
        sample_level=state.sample_level + int(needs_rows),
    )


class Selection(NamedTuple):
    """The selected features, ready for their weights to be fitted. Arrays are by [output, feature] or as noted."""

    features: tuple[Feature, ...]
    weights: np.ndarray  # The old model's projection on these features, from which the first step is Newton's.
    is_free: np.ndarray
    bounds: np.ndarray  # By [(lower, upper), output, feature]. Only a required feature is held to them.
    hessians: np.ndarray  # By [output, feature, feature].
    inverses: np.ndarray
    ridge: np.ndarray  # By [feature, feature].
    size_penalty: float
    max_objective: float  # At which the fitted model is no better than the old one.
    expected_loss: float  # With part of the fall that the quadratic model predicts.
    shadow_price: float

    def fit_weights(self, task: Task, tolerance: float) -> tuple[Individual, float]:
        """Return the fitted model and its loss."""
        design, max_passes = Design(task.space, self.features), ROUND_PASSES * min(task.loss.output_count, 2)
        weights, loss = fit_weights(
            task, design, self.weights, self.inverses, self.ridge, tolerance, max_passes, self.expected_loss
        )
        if (is_outside := weights != (clipped := np.clip(weights, *self.bounds))).any():
            inverses = invert_hessians(self.hessians, self.is_free & ~is_outside)
            weights, loss = fit_weights(task, design, clipped, inverses, self.ridge, tolerance, max_passes)
        return Individual(self.features, np.where(self.is_free & (weights == 0), 1e-12, weights)), loss


def _select_features(
    task: Task,
    items: Sequence[PoolSums],
    residuals: Residuals,
    ridges: tuple[float, float],
    line_price: float,
    size_share: float,
    main_covariances: Mapping[int, float],
) -> list[Selection]:
    """Run a round's stepwise selection, on a worker."""
    (sums,) = items
    pool = Pool(task, residuals, sums, ridges)
    selector = _select_with_restarts(pool, line_price, size_share, main_covariances)
    indices = np.flatnonzero(selector.is_active.any(axis=0) | selector.is_required)
    is_free, ridge = selector.is_active.take(indices, axis=1), pool.ridge[np.ix_(indices, indices)]
    rows = pool.grams.take(indices, axis=1) + pool.ridge[indices]
    hessians, old_weights = rows.take(indices, axis=2), pool.weights * ~selector.is_offset
    inverses = invert_hessians(hessians, is_free)
    weights = np.matvec(inverses, np.matvec(rows, old_weights)) + (pool.weights - old_weights).take(indices, axis=1)
    bounds = np.where(selector.is_required, pool.bounds, np.array([-np.inf, np.inf])[:, None, None])[:, :, indices]

    was_valid = ((pool.bounds[0] <= pool.weights) & (pool.weights <= pool.bounds[1])).all()
    slack = 0.0 if was_valid else REPAIR_SLACK / task.size_factor
    old_objective = residuals.loss * (1 + slack) + selector.compute_size_penalty(pool.weights != 0)
    old_objective += _compute_ridge_penalty(pool.weights, pool.ridge)
    size_penalty = selector.compute_size_penalty(selector.is_active | (pool.weights != old_weights))
    predicted_fall = selector.predict_fall()
    expected_loss = residuals.loss - min(EXPECTED_SHARE * predicted_fall, predicted_fall)
    features = tuple(pool.features[index] for index in indices)
    return [
        Selection(
            features,
            weights,
            is_free,
            bounds,
            hessians,
            inverses,
            ridge,
            size_penalty,
            old_objective,
            expected_loss,
            selector.shadow_price,
        )
    ]


def _select_with_restarts(
    pool: Pool, line_price: float, size_share: float, main_covariances: Mapping[int, float]
) -> Selector:
    """Return a selection among all candidates or, if that ends worse than it began, the best among some of them.

    A candidate that makes a main effect mislead can cost the model stronger features than itself.
    """
    task, rng, attempts = pool.task, np.random.default_rng(0), []
    max_rules = task.settings.max_rules and max(round(task.settings.max_rules * size_share), 1)
    for offered_share in OFFERED_SHARES:
        selector = Selector(pool, line_price, main_covariances)
        selector.is_banned |= (rng.random(len(pool.features)) >= offered_share) & ~selector.is_active.any(axis=0)
        initial_active, initial_fall = selector.is_active.copy(), selector.predict_fall()
        selector.select(max(round(task.max_lines * size_share), 1), max_rules)
        saving = selector.compute_size_penalty(initial_active) - selector.compute_size_penalty(selector.is_active)
        attempts.append((selector.predict_fall() - initial_fall + saving, selector))
        if attempts[-1][0] >= -pool.residuals.dispersions.mean():
            break
    return max(attempts, key=itemgetter(0))[1]


def _compute_ridge_penalty(weights: np.ndarray, ridge: np.ndarray) -> float:
    return float(np.sum(weights @ ridge * weights)) / 2


def estimate_ridges(task: Task, residuals: Residuals) -> tuple[float, float]:
    """Return the empirical Bayes precision of the main effects and of the interactions, times the dispersion."""
    features, weights = residuals.individual
    design = Design(task.space, features)
    main, interaction = weights[:, 1 : design.main_count], weights[:, design.main_count :]
    # Two weights of 1 stand in for a model that has few.
    main_precision = (np.count_nonzero(main) + 2) / (np.sum(weights @ design.main_ridge * weights) + 2)
    interaction_precision = (np.count_nonzero(interaction) + 2) / (np.sum(interaction**2) + 2 / main_precision)
    factor = TUNING.ridge_factor * float(residuals.dispersions.mean())
    floor = TUNING.min_precision * task.loss.is_classification
    return factor * max(float(main_precision), floor), factor * max(float(interaction_precision), floor)


def _assign_tables(task: Task, individual: Individual, new_tables: Sequence[tuple[int, ...]]) -> Individual:
    """Make cells of the rules on the pairs of `new_tables`, or else a rule of a table's only cell if it reads true."""
    weights = individual.to_columns()
    if new_tables:
        changed = [feature for feature in weights if feature.kind == Kind.RULE and feature.columns in new_tables]
    else:
        changed = [cells[0] for cells in collect_tables(weights).values() if len(cells) == 1]
        lower, upper = task.compute_rule_bounds([cell.terms for cell in changed])[:, 0]
        changed = [cell for index, cell in enumerate(changed) if lower[index] <= weights[cell][0] <= upper[index]]
    for feature in set(changed) - task.constraints.previous:
        weights[Feature(Kind.CELL if new_tables else Kind.RULE, feature.terms)] = weights.pop(feature)
    return Individual.from_columns(weights)


def _rebase_main_effects(task: Task, individual: Individual, rng: np.random.Generator) -> Individual:
    """Return the same function in other features, so that selection can drop any word and merge similar groups.

    A numeric column gets a new anchor, and a column of categories nested sets in the order of their effects.
    """
    space = task.space
    if task.loss.output_count > 1 or task.constraints.previous:
        return individual
    design, weights = Design(space, individual.features), individual.to_columns()
    for column, block in design.blocks.items():
        grid = space.grids[column]
        old = [feature for feature in individual.features[block] if not space.is_special(feature.terms[0])]
        if len(old) < 2 or grid.column.levels or column in task.constraints.fixed_words:
            continue
        terms = [feature.terms[0] for feature in old]
        effect = np.sum([weights.pop(feature) * space.get_main_lookup(feature.terms[0]) for feature in old], axis=0)
        if grid.column.is_numeric:
            knots = list_knots(terms)
            anchor = knots.pop(rng.integers(len(knots)))
            terms = [Term(column, anchor, knot) for knot in knots]
        else:
            groups = sorted(space.group_categories(column, terms), key=lambda group: float(effect[group[0]]))
            terms = [Term(column, members=tuple(sorted(sum(groups[i:], ())))) for i in range(1, len(groups))]
        solved = np.linalg.lstsq(np.array([space.get_main_lookup(term) for term in terms]).T, effect)[0]
        weights |= {Feature(Kind.MAIN, (term,)): weight[None] for term, weight in zip(terms, solved, strict=True)}
    return Individual.from_columns(weights)
