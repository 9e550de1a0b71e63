import re
from html import escape
from string import Formatter

import numpy as np
import pytest
from markdown_it import MarkdownIt
from sklearn.exceptions import NotFittedError

from fuzzy_core import ESTIMATORS, HedgeRuleClassifier
from fuzzy_core.export import markup
from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.export.languages import en, vi
from fuzzy_core.export.tables import format_word_range
from fuzzy_core.fuzzy_sets.hedge_algebra import WORD_NAMES
from fuzzy_core.fuzzy_sets.membership import Word
from tests.awkward import (
    BAD_LABEL,
    GOOD_LABEL,
    HOUSING_COLUMN,
    get_fitted_estimator,
    make_edge_case_table,
    make_minimal_estimator,
)

HOSTILE = "a|b *c* _d_ `e` [f](g) <i>h</i> &amp; \\ $j$ ~~k~~ %{^} #"


@pytest.mark.parametrize("learner", ESTIMATORS)
@pytest.mark.integration
def test_rules_text_lists_every_rule(learner):
    model = get_fitted_estimator(learner)
    frame = model.rules_table()
    for language, prefix in (("en", "IF "), ("vi", "NẾU ")):
        for output_format in ("text", "markdown", "latex", "html"):
            assert model.rules_text(output_format, language).count(prefix) == (frame["kind"] == "interaction").sum()
    assert frame.index.tolist() == list(range(1, model.n_rules_ + 1))
    assert frame["conditions"].sum() == model.n_conditions_
    assert set(frame["then"]) <= {BAD_LABEL, GOOD_LABEL} and frame["precision"].dropna().between(0, 1).all()
    assert ("hesitation" in frame) == (learner == "pythagorean_tree")


def test_rules_text_shows_weights_counts_and_ranges(tmp_path):
    (tmp_path / "rules.yaml").write_text(
        "rules: [{if: [[debt, is at least, high], [select, is at most, low]], then: bad's, weight: 1.25}]"
    )
    model = get_fitted_estimator("ifrg").edit_rules(tmp_path / "rules.yaml", *make_edge_case_table(800))
    base, text = model.model_.predictor, model.rules_text()
    (rule,) = base.rules
    debt, date = map(base.get_word, rule.conditions)
    core_end, support_end = (model.model_.columns[2].format_value(day) for day in date.falls)
    assert re.search(rf"1 +1.25 +{rule.cases} +{rule.correct / rule.cases:.0%} +IF debt is at least high \(", text)
    assert f"select is at most early ({core_end} or earlier, partly before {support_end}) THEN bad's\n" in text
    assert re.search(rf"debt +at least high +{debt.rises[1]:g} or more +{debt.rises[0]:g}\n", text)
    assert "If no rule fires, the decision is good" in " ".join(text.split())


@pytest.mark.parametrize(
    ("word", "language", "expected"),
    [
        (Word("w", (1, 2.5), (4, 6)), "en", ("2.5 to 4", "1 and 6")),
        (Word("w", (1, 2.5), (2.5, 6)), "vi", ("2,5", "1 và 6")),
        (Word("w", None, (3, 3)), "en", ("3 or less", "once past 3")),
        (Word("w", (1 / 3, 1e-7 + 2)), "en", ("2.0000001 or more", "0.333333")),
    ],
)
def test_format_word_range_by_language(word, language, expected):
    assert format_word_range(word, "debt", ModelFormatter(get_fitted_estimator("hedge").model_, language)) == expected


def test_format_class_prefixes_numeric_label():
    X = np.arange(90.0).reshape(-1, 1) / 7
    assert re.search(r"\n  class = 7 ", make_minimal_estimator("hedge").fit(X, np.repeat([2, 7, 9], 30)).rules_text())


def test_markup_escapes_user_text():
    blocks = [markup.Heading(HOSTILE), markup.Paragraph(HOSTILE, [HOSTILE]), markup.Table([HOSTILE], [[HOSTILE]], "l")]
    rendered = MarkdownIt().enable(["table", "strikethrough"]).render(markup.render_markdown(blocks))
    assert rendered.count(escape(HOSTILE)) == markup.render_html(blocks).count(escape(HOSTILE)) == 5
    spelled = (
        r"a\textbar{}b {*}c{*} \_d\_ \textasciigrave{}e\textasciigrave{} {[}f{]}(g) \textless{}i\textgreater{}h"
        r"\textless{}/i\textgreater{} \&amp; \textbackslash{} \$j\$ \textasciitilde{}\textasciitilde{}k"
        r"\textasciitilde{}\textasciitilde{} \%\{\textasciicircum{}\} \#"
    )
    assert markup.render_latex(blocks).count(spelled) == 5
    assert markup.render_text([markup.Paragraph("a\x1b[2J\nb")]) == "a\\x1b[2J\\nb\n"


def test_text_table_aligns_wide_characters():
    text = markup.render_text([markup.Table(["name", "n"], [["年収", "1"], ["e\u0302", "22"]], "lr")])
    assert text.splitlines() == ["  name   n", "  年収   1", "  e\u0302     22"]


def test_catalogs_have_same_messages():
    def blanks(phrases):
        return {key: {part[1] for part in Formatter().parse(text)} - {None} for key, text in phrases.items()}

    assert blanks(vi.PHRASES) == blanks(en.PHRASES)
    for words in (vi.WORDS, vi.DATE_WORDS, en.DATE_WORDS):
        assert set(words) == set(WORD_NAMES.values()) and len(set(words.values())) == len(words)


def test_repr_html_requires_fit():
    page = get_fitted_estimator("hedge")._repr_mimebundle_()["text/html"]
    assert "95% interval" in page and escape(HOUSING_COLUMN) in page and HOUSING_COLUMN not in page
    assert "HedgeRuleClassifier" in HedgeRuleClassifier()._repr_html_()
    assert "HedgeRuleClassifier" in HedgeRuleClassifier()._repr_mimebundle_()["text/html"]
    with pytest.raises(NotFittedError):
        HedgeRuleClassifier().rules_text()
