"""Files whose header declares the columns: ARFF, KEEL and Orange."""

from datetime import datetime

import pytest

from fuzzy_core.errors import InputError
from pipeline.data import DataSettings, plan_table

KEEL = """\
@relation loans
@attribute status{good, bad}
@attribute months integer[1, 72]
@attribute branch {1, 2, 3}
@attribute id real [0.0, 9.0]
@inputs months, branch
@outputs status
@data
good, 06, 1, 1.0
bad, <null>, 3, 2.0
"""
ARFF = """\
% A comment, with an odd " quote
@RELATION 'my loans'
@ATTRIBUTE 'income (k)' NUMERIC
@ATTRIBUTE home {'own, mortgaged', rent}
@ATTRIBUTE "owner's note" STRING
@ATTRIBUTE opened DATE "yyyy-MM-dd"
@ATTRIBUTE class {1,2}

@DATA
1.5, 'own, mortgaged', 'it\\'s "new"', "2020-01-31",1
% between rows {2}
?,rent,12,?,2
"""


def make_arff(rows, **types):
    return "@relation r\n" + "".join(f"@attribute {name} {type_}\n" for name, type_ in types.items()) + f"@data\n{rows}"


def get_roles(path, **settings):
    found = plan_table(DataSettings(str(path), **settings)).roles
    return found.target, found.weight, found.ignore


def test_keel_declarations(read, saved):
    path = saved(KEEL, "loans-10-1tra.dat")
    assert get_roles(path) == ("status", None, ("id",))
    expected = {"status": ["good", "bad"], "months": [6, None], "branch": ["1", "3"], "id": [None, None]}
    assert read(path, shards=2).columns == expected


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_arff_quotes_and_comments(read, saved, line_end):
    assert read(saved(ARFF.replace("\n", line_end), "a.arff"), shards=3).columns == {
        "income (k)": [1.5, None],
        "home": ["own, mortgaged", "rent"],
        "owner's note": ['it\'s "new"', "12"],
        "opened": [datetime(2020, 1, 31), None],
        "class": [1, 2],
    }


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["'own, mortgaged'", '"rent"', "''"], ["own, mortgaged", "rent", None]),
        (["O'Brien", "'a b'", "D'Arcy"], ["O'Brien", "a b", "D'Arcy"]),
        (['"it\'s"', "'a \"b\"'", " 'c'"], ["it's", 'a "b"', "c"]),
    ],
)
def test_arff_quotes_inside_field(read, saved, cells, expected):
    rows = "".join(f"{cell},a\n" for cell in cells)
    text = f"@relation r\n@attribute name string\n@attribute class string\n@data\n{rows}"
    assert read(saved(text, "a.arff")).columns["name"] == expected


@pytest.mark.parametrize(
    "rows",
    [
        "1,'a b',p\n?,c,q\n",
        "1,'a b',p % a note, with 'quotes\n?,c,q%another\n",
        "1\t'a b'\tp\n?\tc\tq\n",
        "1 'a b' p\r\n?  c q \r\n",
        "1 , 'a b' ,p,\n  ? ,c, q\n",
        "1, a b, p\n, c, q\n",
        "{0 1, 1 'a b'}\n{0 ?, 1 c, 2 q}\n",
    ],
    ids=["plain", "comments", "tabs", "spaces", "padded", "keel", "sparse"],
)
def test_arff_row_variants(read, saved, rows):
    path = saved(make_arff(rows, x="numeric", s="string", y="{p, q}"), "a.arff")
    for shards in (1, 3):
        assert read(path, shards).columns == {"x": [1, None], "s": ["a b", "c"], "y": ["p", "q"]}


def test_arff_sparse_defaults(read, saved):
    path = saved(make_arff("{}\n{0 2, 1 off}\n", x="real", y="{'switched on', off}"), "a.arff")
    assert read(path).columns == {"x": [0, 2], "y": ["switched on", "off"]}


@pytest.mark.parametrize("comment", ["", "% slower to read\n"])
def test_arff_quoted_question_mark(read, saved, comment):
    path = saved(make_arff(f"NA,NA\n'?',p\n?,p\nnull,p\n{comment}", region="{NA,'?',null}", y="{NA,p}"), "a.arff")
    assert read(path).columns == {"region": ["NA", "?", None, "null"], "y": ["NA", "p", "p", "p"]}


@pytest.mark.parametrize(
    ("pattern", "cell", "expected"),
    [
        ("MM.dd.yyyy", "01.02.2020", datetime(2020, 1, 2)),
        ("dd/MM/yy", "01/02/55", datetime(1955, 2, 1)),
        ("yyyyMMdd", "20200102", datetime(2020, 1, 2)),
        ("'d MMM yyyy h:mm a'", "'2 Jan 2020 1:05 PM'", datetime(2020, 1, 2, 13, 5)),
        ("\"yyyy-MM-dd'T'HH:mm:ssZ\"", "2020-01-02T03:00:00+0100", datetime(2020, 1, 2, 2)),
        ("% ISO 8601", "2020-01-02T03:04:05", datetime(2020, 1, 2, 3, 4, 5)),
    ],
)
def test_arff_date_formats(read, saved, pattern, cell, expected):
    path = saved(make_arff(f"{cell},p\n?,q\n", day=f"date {pattern}", y="{p,q}"), "a.arff")
    assert read(path).columns["day"] == [expected, None]


def test_arff_instance_weights(read, saved):
    path = saved(make_arff("1,p,{5}\n2,q\n{0 3}, {0.5} % sparse\n", x="numeric", y="{p,q}"), "a.arff")
    assert get_roles(path) == ("y", "instance weight", ())
    assert read(path, shards=2).columns == {"instance weight": [5, 1, 0.5], "x": [1, 2, 3], "y": ["p", "q", "p"]}


@pytest.mark.parametrize(
    ("rows", "type_", "message"),
    [
        ("1,2,p\n", "numeric", "'1,2,p' .* has 3 cells, not 2"),
        ("{7 1}\n", "numeric", "not a list of attribute numbers"),
        ("31/01/2020,p\n", "date MM/dd/yyyy", "'31/01/2020' .* does not fit"),
        ("2020-05,p\n", "date yyyy-ww", "'ww' is not supported"),
        ("'1',p\n", "relational", "relational"),
    ],
)
def test_arff_invalid(read, saved, rows, type_, message):
    with pytest.raises(InputError, match=message):
        read(saved(make_arff(rows, x=type_, y="{p,q}"), "a.arff"))


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("a.tab", "sold\tsize\tprice\tname\tw\nyes no\td\tc\tstring\tc\nclass\t\t\tmeta\tweight\n"),
        ("a.txt", "sold\tsize\tprice\tname\tw\ndiscrete\tdiscrete\tcontinuous\ts\t\nclass\t\t\t\tw\n"),
        ("a.tab", "Sales\n\nsold\tsize\tprice\tname\tw\nd\td\tc\ts\tc\nclass\t\t\tm\tw\n"),
        ("a.tab", "cD#sold\tD#size\tprice\tmS#name\twC#w\n"),
    ],
)
def test_orange_header(read, saved, name, header):
    path = saved(header + "yes\t1\t2.5\tAnn\t1\nno\t2\t?\tBo\t3\n", name)
    assert get_roles(path) == ("sold", "w", ("name",))
    expected = {"sold": ["yes", "no"], "size": ["1", "2"], "price": [2.5, None], "name": [None, None], "w": [1, 3]}
    assert read(path, shards=2).columns == expected


@pytest.mark.parametrize("name", ["a.tab", "a.tsv"])
def test_orange_header_not_detected_in_data(read, saved, name):
    assert read(saved("x\ty\nd\tc\nm\tc\nd\tw\n", name)).shard_rows == [3]
