import pytest

from fuzzy_core.dataset.columns import Column
from fuzzy_core.errors import InputError
from fuzzy_core.fuzzy_sets.membership import Word
from fuzzy_core.learners.trees.hierarchy import find_unlisted_categories, generalize_column, read_hierarchies

CITY = Column("city", "category", categories=("Hanoi", "Hue", "Lyon", "Oslo", "Paris"))
REGIONS = {"Europe": {"France": ["paris", "Lyon", "Nice"], "Norway": ["Oslo"]}, "Asia": ["Hanoi", "Hue"]}
AGE = Column("age", "number", 0, 100)


def get_categories(words):
    return {word.name: word.categories for word in words}


def test_generalize_column_selects_level():
    asia = {"Asia": ("Hanoi", "Hue")}
    assert (
        get_categories(generalize_column(CITY, REGIONS, 3)) == {"France": ("Lyon", "Paris"), "Norway": ("Oslo",)} | asia
    )
    assert get_categories(generalize_column(CITY, REGIONS, 2)) == {"Europe": ("Lyon", "Oslo", "Paris")} | asia


def test_generalize_column_unlisted_and_pooled():
    column, hierarchy = Column("c", "category", categories=("a", "b", "c"), pooled=True), {"ab": ["a", "b"]}
    assert generalize_column(column, hierarchy, 5) == (
        Word("ab", categories=("a", "b")),
        Word("c", categories=("c",)),
        Word("another value", others=True),
    )
    assert find_unlisted_categories(column, hierarchy) == ["c"]


def test_generalize_column_numeric_ranges():
    ages = {"adult": {"old": ["70", "90"], "working": ["25", "60"]}, "child": ["0", "15"]}
    assert generalize_column(AGE, ages, 3) == (
        Word("child", None, (15, 25)),
        Word("working", (15, 25), (60, 70)),
        Word("old", (60, 70), None),
    )
    assert generalize_column(AGE, ages, 2) == (Word("child", None, (15, 25)), Word("adult", (15, 25), None))


def test_generalize_column_date_ranges():
    eras = {"early": ["1970-01-01", "1970-01-11"], "late": ["1970-01-21", "1971-01-01"]}
    assert generalize_column(Column("day", "date", 0, 400), eras, 2)[0] == Word("early", None, (10, 20))


@pytest.mark.parametrize(
    ("column", "hierarchy", "message"),
    [
        (CITY, {"one": ["Hue"], "other": ["hue"]}, "under both 'one' and 'other'"),
        (AGE, {"young": ["0", "30"], "old": ["30", "90"]}, "Leave a gap"),
        (AGE, {"young": ["1", "2", "3"]}, "data.categorical"),
        (AGE, {"young": ["low", "high"]}, "needs a range"),
    ],
)
def test_generalize_column_rejects_invalid_hierarchy(column, hierarchy, message):
    with pytest.raises(InputError, match=message):
        generalize_column(column, hierarchy, 5)


def test_read_hierarchies_preserves_strings(tmp_path):
    (tmp_path / "h.yaml").write_text("country:\n  northern: [no, 01, Hà Nội]\n", encoding="utf-8")
    assert read_hierarchies(str(tmp_path / "h.yaml")) == {"country": {"northern": ["no", "01", "Hà Nội"]}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must map columns"),
        ("a: {b: [", "Cannot read"),
        ("city: [Hue, Oslo]", "city must hold named concepts"),
        ("city: {Asia: Hue}", "city > Asia must hold"),
        ("city: {Asia: [{Vietnam: [Hue]}]}", "city > Asia must hold"),
    ],
)
def test_read_hierarchies_rejects_malformed_file(tmp_path, text, message):
    (tmp_path / "h.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_hierarchies(str(tmp_path / "h.yaml"))
