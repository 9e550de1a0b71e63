"""One fit, from top to bottom."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from joblib import effective_n_jobs

from fuzzy_core.callbacks import TrainingCallback
from fuzzy_core.dataset.binning import BinnedRows
from fuzzy_core.dataset.columns import Column
from fuzzy_core.dataset.dataset import Dataset
from fuzzy_core.dataset.messages import WarningMessage
from fuzzy_core.dataset.source import Rows
from fuzzy_core.dataset.targets import format_label
from fuzzy_core.learners.common.base import FrontCandidate, Learned
from fuzzy_core.learners.common.optimizers import find_pareto_front
from fuzzy_core.learners.hedge.candidates import CandidateGenerator
from fuzzy_core.learners.hedge.constraints import list_named_columns, parse_constraints
from fuzzy_core.learners.hedge.evolution import run_genetic_search
from fuzzy_core.learners.hedge.finalization import finalize_models
from fuzzy_core.learners.hedge.forward_selection import SearchState, run_round
from fuzzy_core.learners.hedge.params import (
    MAX_FEATURE_COLUMNS,
    TUNING,
    HedgeSettings,
    get_default_max_lines,
)
from fuzzy_core.learners.hedge.schedule import SampleSchedule
from fuzzy_core.learners.hedge.significance import find_associated_columns
from fuzzy_core.learners.hedge.table import BinnedTable
from fuzzy_core.learners.hedge.target import Response
from fuzzy_core.learners.hedge.task import Task
from fuzzy_core.learners.hedge.terms import INTERCEPT, Design, Individual, TermSpace
from fuzzy_core.learners.hedge.warm_start import PreviousModelEncoder, create_initial_individual
from fuzzy_core.model.inference import RuleScorer
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import RuleBase

MAIN_EFFECT_SHARE = 0.8  # Of the limits on size, while interactions are yet to come.
LARGE_EFFECT_SHARE = 0.02
MIN_INTERACTION_ROUNDS = 2
FRONT_ROWS = 10_000
MAX_SCREENED_PAIRS = 4
MAX_SCREENING_PRODUCTS = 3e9  # Rows times columns squared.
SCREENING_ROW_RANGE = 1_000, 8_000
SCREENING_BLOCK_COLUMNS = 1_024
MAX_SCREENED_CLASSES = 3


def learn_hedge(
    data: Dataset, response: Response, settings: HedgeSettings, previous: Model | None, callback: TrainingCallback
) -> Learned:
    base = previous.predictor if previous and isinstance(previous.predictor, RuleBase) else None
    column_count = len(data.features)
    if column_count > MAX_FEATURE_COLUMNS:
        required = [*list_named_columns(settings, base), *_find_interacting_columns(data)]
        data = data.select_features(MAX_FEATURE_COLUMNS, required)
    constraints = parse_constraints(data, response, settings, base)
    table = BinnedTable.from_dataset(data, constraints.grids, response, effective_n_jobs(settings.n_jobs))
    space = TermSpace(
        constraints.grids, table.marginals.weights, constraints.given_lookups, constraints.count_fixed_lines()
    )
    default_lines = get_default_max_lines(response.loss.output_count)
    task = Task(table, table, space, constraints, settings, settings.max_lines or default_lines, column_count)

    individual = create_initial_individual(response, constraints)
    residuals = task.compute_residuals(Individual((INTERCEPT,), individual.weights[:, :1]))
    terms = [feature.terms[0] for feature in CandidateGenerator(task, residuals, 0.0, False).propose_main_effects()]
    task = dataclasses.replace(task, associated_columns=find_associated_columns(task, residuals, terms))
    if previous and base:
        encoder = PreviousModelEncoder(base, _match_outputs(previous, data), space, constraints)
        individual = encoder.add_features(individual, settings.max_conditions)
        constraints.previous = frozenset(individual.features)
    line_price = (
        settings.condition_cost * TUNING.line_price * 2 * residuals.loss * min(default_lines / task.max_lines, 1)
    )
    schedule = SampleSchedule(task, residuals)
    state = SearchState(individual, residuals.loss, (1.0, 1.0), line_price, line_price)
    state = _grow_model(schedule, state, data.seed, callback)
    searches = []
    if settings.generations:
        state, log = run_genetic_search(schedule, state, data.seed, callback)
        searches.append(log)
    chosen, *others = finalize_models(schedule.task, data, state)
    return Learned(chosen, _score_front(chosen, others, data, response), searches, _list_warnings(chosen, task))


def _match_outputs(previous: Model, data: Dataset) -> list[int | None]:
    """Return this fit's output for each output of `previous`, or None for a class that has no counterpart."""
    old, new = (list(map(format_label, classes)) for classes in (previous.classes, data.classes))
    if previous.is_regression or (len(old) == len(new) == 2):
        return [0]
    return [new.index(label) if label in new and min(len(old), len(new)) > 2 else None for label in old]


def _grow_model(schedule: SampleSchedule, state: SearchState, seed: int, callback: TrainingCallback) -> SearchState:
    """Select main effects and then interactions, with the words where the algebra's default measures put them."""
    task = schedule.task
    settings, rng = task.settings, np.random.default_rng(seed)
    max_conditions = min(settings.max_conditions, settings.search_conditions)
    growth = task.size_factor ** (0.5 if task.loss.output_count == 1 else 1)
    rounds = [(0, 1.0)] * 2 * (len(state.individual.features) > 1)  # These only fit the features that are given.
    is_complete = settings.max_conditions == 1 or task.constraints.previous
    rounds += [(1, 1.0 if is_complete else MAIN_EFFECT_SHARE)] * TUNING.main_effect_rounds
    interaction_count = round(TUNING.interaction_rounds * growth)
    rounds += [(max_conditions, 1.0)] * interaction_count
    null_loss, stall_count, required_count = state.loss, 0, len(rounds) - interaction_count + MIN_INTERACTION_ROUNDS
    for number, (condition_count, size_share) in enumerate(rounds, 1):
        if condition_count > 1 and not task.main_covariances and not task.constraints.previous:
            task.main_covariances.update(_compute_main_covariances(task, state.individual))
        task = schedule.get_task(state.sample_level, number == len(rounds) and not settings.generations)
        initial_loss = task.compute_residuals(state.individual).loss
        state = run_round(task, state, condition_count, False, rng, size_share)
        min_gain = TUNING.min_round_gain * min(state.loss, null_loss - state.loss) / task.size_factor
        can_stop = task.table is schedule.task.table or (settings.generations and task.size_factor == 1)
        stall_count = stall_count + 1 if number >= required_count and initial_loss - state.loss <= min_gain else 0
        is_done = can_stop and stall_count >= (1 if task.size_factor == 1 else 2)
        callback.report_progress("rules", len(rounds) if is_done else number, len(rounds))
        if is_done:
            break
    return state


def _compute_main_covariances(task: Task, individual: Individual) -> dict[int, float]:
    """Return by column the covariance of its main effect with the target, if that is a large share of them all."""
    design = Design(task.space, individual.features)
    contrasts = design.project_histogram(task.table.marginals.lifts)
    products = (contrasts * individual.weights[:, : design.main_count]).sum(axis=0)
    covariances = {column: float(products[block].sum()) for column, block in design.blocks.items()}
    return {
        column: value for column, value in covariances.items() if value > LARGE_EFFECT_SHARE * products[1:].sum() > 0
    }


def _list_warnings(base: RuleBase, task: Task) -> list[str]:
    if not base.rules:
        text = "No column says more about the target than chance would, so the model has no rule."
        if min(task.max_lines, 2 * (task.settings.max_rules or 2)) < 4 and task.associated_columns:
            text = "No effect fits within max_lines and max_rules, so the model has no rule."
        return [WarningMessage.from_text("no_signal", text)]
    if task.settings.max_lines or task.settings.max_rules or base.n_lines < 0.97 * task.max_lines:
        return []
    text = f"The model reached its limit of {task.max_lines:,} lines. With a higher max_lines it may fit better."
    return [WarningMessage.from_text("line_limit", text, limit=task.max_lines)]


def _score_front(
    chosen: RuleBase, others: Sequence[RuleBase], data: Dataset, response: Response
) -> list[FrontCandidate]:
    """Return the front of loss against lines, from small to large and with `chosen`, scored on a sample."""
    bases = [chosen, *(base for base in others if base.rules)]
    used = set().union(*(base.used_columns for base in bases))
    data = dataclasses.replace(data, features=tuple(column for column in data.features if column.name in used))
    sample = data.sample_rows(FRONT_ROWS) if used else data
    scorers = [RuleScorer(base, data.features) for base in bases]
    weights, losses, errors, totals = sample.shards.total(_sum_scores, data.features, scorers, response).T
    losses, accuracies = losses / weights, 1 - errors / np.maximum(totals, 1)
    sizes = np.array([base.n_lines for base in bases])
    front = find_pareto_front(np.column_stack([-losses, -sizes])).tolist()
    indices = sorted({0, *(index for index in front if sizes[index] != sizes[0])}, key=sizes.__getitem__)
    return [FrontCandidate(bases[index], float(accuracies[index]), float(losses[index])) for index in indices]


def _sum_scores(rows: Rows, columns: Sequence[Column], scorers: Sequence[RuleScorer], response: Response) -> np.ndarray:
    """Return sums by [rule base, (weight, and then the parts of `Response.score_rows`)]."""
    sums = np.zeros((len(scorers), 4), np.int64)
    for block in rows.iter_blocks(columns):
        _, weights = response.get_targets_and_weights(block)
        for out, scorer in zip(sums, scorers, strict=True):
            values = block.values[[columns.index(column) for column in scorer.columns]]
            parts = 1, *response.score_rows(scorer, values, block)
            out += [response.to_fixed_point(part * weights).sum() for part in parts]
    return sums


def _find_interacting_columns(data: Dataset) -> list[str]:
    """Return the columns of a wide table that tell in pairs what neither tells alone, so that screening keeps them."""
    row_count = int(np.clip(MAX_SCREENING_PRODUCTS / len(data.features) ** 2, *SCREENING_ROW_RANGE))
    parts = data.sample_rows(row_count, reweighted=False).bin_features().shards.map(_get_bins_and_labels)
    labels = np.concatenate([labels for _, labels in parts])
    order = np.argsort(labels, kind="stable")  # Each shard is sorted by class, so this order is the same on any shards.
    bins, labels = np.concatenate([bins for bins, _ in parts], axis=1)[:, order], labels[order]
    is_upper = bins > np.median(bins, axis=1, keepdims=True) - 0.25
    is_upper ^= is_upper.all(axis=1, keepdims=True) & (bins == bins.min(axis=1, keepdims=True))
    commonest = np.argsort(-data.class_counts, kind="stable")[: min(len(data.classes) - 1, MAX_SCREENED_CLASSES)]
    targets = [labels > np.median(labels)] if data.target else [labels == label for label in commonest]
    pairs = (pair for target in targets for pair in _find_strong_pairs(is_upper, target * 1.0))
    return [data.features[index].name for pair in pairs for index in pair]


def _get_bins_and_labels(rows: BinnedRows) -> tuple[np.ndarray, np.ndarray]:
    return rows.bins, rows.labels


def _find_strong_pairs(is_upper: np.ndarray, target: np.ndarray) -> list[tuple[int, int]]:
    """Return the pairs of columns whose four quadrants differ beyond chance, as in FAST (Lou et al. 2013)."""
    halves = is_upper.astype(np.float32)
    halves -= halves.mean(axis=1, keepdims=True)
    halves /= np.maximum(halves.std(axis=1, keepdims=True), 0.2)  # A rare half would give its few rows too much say.
    residuals = (target - target.mean()).astype(np.float32)
    residuals /= np.sqrt(np.square(residuals).sum()) + 1e-30
    threshold = np.sqrt(4 * np.log(len(halves) + 1)) + 1
    pairs: list[tuple[float, int, int]] = []
    for start in range(0, len(halves), SCREENING_BLOCK_COLUMNS):
        scores = np.triu(np.abs((halves[start : start + SCREENING_BLOCK_COLUMNS] * residuals) @ halves[start:].T), 1)
        firsts, seconds = np.nonzero(scores > threshold)
        pairs += zip(-scores[firsts, seconds], (firsts + start).tolist(), (seconds + start).tolist(), strict=True)
    return [(first, second) for _, first, second in sorted(pairs)[:MAX_SCREENED_PAIRS]]
