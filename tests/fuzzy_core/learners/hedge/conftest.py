import pytest

from fuzzy_core import HedgeRuleClassifier
from tests.scorecards import make_loans


@pytest.fixture(scope="package")
def loans():
    """Inputs, labels and the default model."""
    X, y = make_loans(12_000)
    return X, y, HedgeRuleClassifier().fit(X, y)
