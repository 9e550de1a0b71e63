import copy

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.exceptions import NotFittedError

import fuzzy_core
from fuzzy_core.errors import InputError

AMOUNT = r"amount in $\euro$ or $"  # Invalid as mathtext.


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({AMOUNT: rng.uniform(0, 900, 300), "purpose": rng.choice(["car", "boat"], 300)})
    return X, np.where(X[AMOUNT] > 500, "large", np.where(X["purpose"] == "car", r"$\x$", "small"))


@pytest.fixture(scope="module")
def model(rows):
    return fuzzy_core.HedgeRuleClassifier(generations=3, population=6).fit(*rows)


def collect_texts(figure):
    assert isinstance(figure, Figure) and figure._repr_png_().startswith(b"\x89PNG")
    return {text.get_text() for text in figure.findobj(lambda artist: hasattr(artist, "get_text"))}


def test_plot_words_labels_all_classes(model, rows):
    assert {AMOUNT, "purpose", "200", "800", *rows[1]} <= collect_texts(model.plot_words())
    assert len(model.plot_words("purpose").axes) == 1


def test_plot_confusion_counts_given_rows(model, rows):
    X, y = rows
    correct_count = np.sum((model.predict(X) == y) & (y == "large"))
    assert str(correct_count) in collect_texts(model.plot_confusion(X, y))
    assert "Calibration" in collect_texts(model.plot_calibration(X, y))


def test_training_plots_match_fit(model):
    assert list(model.plot_search().axes[0].lines[0].get_ydata()) == model.searches_[0].fitness
    assert list(model.plot_front().axes[0].lines[-1].get_xdata()) == [model.n_lines_]


def test_plot_tree_shows_each_leaf(rows):
    tree = fuzzy_core.FuzzyRoughTreeClassifier().fit(*rows)
    assert sum(text.get_text().startswith("→") for text in tree.plot_tree().axes[0].texts) == tree.n_rules_ > 2


def test_plots_apply_saved_decision(rows, model):
    X, y = rows
    noisy = np.where(np.arange(len(y)) % 5, y, "large")
    tree = fuzzy_core.FuzzyRoughTreeClassifier().fit(X, noisy).decide_by(threshold={"large": 0.05})
    assert {text for text in collect_texts(tree.plot_tree()) if text.startswith("→")} == {"→ large"}
    assert "Log loss against size" in collect_texts(copy.copy(model).decide_by(threshold={"large": 0.05}).plot_front())


def test_plots_support_neighborhood_model(rows):
    model = fuzzy_core.NeighborhoodRoughClassifier().fit(*rows)
    assert AMOUNT in collect_texts(model.plot_words()) and "Accuracy against the radius" in collect_texts(
        model.plot_front()
    )


def test_plots_of_loaded_model(model, tmp_path):
    model.save(tmp_path / "model.json")
    loaded = fuzzy_core.load(tmp_path / "model.json")
    assert AMOUNT in collect_texts(loaded.plot_words())
    for plot, message in ((loaded.plot_search, "model file"), (loaded.plot_tree, "does not grow a tree")):
        with pytest.raises(InputError, match=message):
            plot()
    with pytest.raises(InputError, match="Did you mean 'purpose'"):
        loaded.plot_words("purpos")
    with pytest.raises(NotFittedError):
        fuzzy_core.HedgeRuleClassifier().plot_front()
