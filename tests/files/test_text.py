"""Text matrices as NumPy, pandas and R write them, and as spreadsheets and people do."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

M = np.array([[1.5, -2.25, 3.0], [4000.0, 0.125, -6.5e-7], [7.0, 8.5, 9.75]])
PLAIN, NAMED = pd.DataFrame(M), pd.DataFrame(M, ["a", "b b", "c"], ["x", "y, in m", "z 2"])
DATED = pd.DataFrame(M, pd.date_range("2024-01-30", periods=3, name="day"), ["x", "y", "z"])
HEADER, INDEX = "as a title or header", "as an index"


def r(call):
    subprocess.run(["Rscript", "-e", f"m <- matrix(c({str(M.T.ravel().tolist())[1:-1]}), 3); {call}"], check=True)


WRITERS = {
    "savetxt": (lambda: np.savetxt("a", M), []),
    "savetxt, remarks": (lambda: np.savetxt("a", M, "%12g", ", ", header="run 3\nx,y,z", footer="1 2 3"), ["comments"]),
    "savetxt, gzip": (lambda: (np.savetxt("a.gz", M, delimiter="\t"), Path("a.gz").rename("a")), []),
    "pandas": (lambda: PLAIN.to_csv("a"), [HEADER, INDEX]),
    "pandas, no index": (lambda: NAMED.to_csv("a", index=False), [HEADER]),
    "pandas, bare": (lambda: PLAIN.to_csv("a", index=False, header=False), []),
    "pandas, names": (lambda: NAMED.to_csv("a"), [HEADER, INDEX]),
    "pandas, filtered": (lambda: NAMED.set_axis([3, 17, 5]).to_csv("a", sep="\t"), [HEADER, INDEX]),
    "pandas, saved twice": (lambda: (PLAIN.to_csv("a"), pd.read_csv("a").to_csv("a", index=False)), [HEADER, INDEX]),
    "pandas, dates": (lambda: DATED.to_csv("a"), [HEADER, INDEX]),
    "pandas, two levels": (lambda: DATED.set_index(NAMED.index, append=True).to_csv("a"), [HEADER, INDEX, "column 2"]),
    "pandas, two levels of columns": (
        lambda: PLAIN.set_axis(pd.MultiIndex.from_product([["a"], [5, 7, 9]]), axis=1).to_csv("a"),
        [HEADER, INDEX],
    ),
    "pandas, all quoted": (lambda: NAMED.to_csv("a", quoting=1, decimal=","), [HEADER, INDEX]),
    "pandas, printed": (lambda: PLAIN.to_string("a"), [HEADER, INDEX]),
    "German sheet": (lambda: NAMED.to_csv("a", sep=";", decimal=",", encoding="utf-8-sig"), [HEADER, INDEX]),
    "Unicode text": (lambda: NAMED.to_csv("a", sep="\t", encoding="utf-16", lineterminator="\r\n"), [HEADER, INDEX]),
    "old Mac": (lambda: NAMED.add_prefix("é").to_csv("a", encoding="mac-roman", lineterminator="\r"), [HEADER, INDEX]),
    "write.csv": (lambda: r("write.csv(m, 'a')"), [HEADER, INDEX]),
    "write.csv, numbers as names": (lambda: r("colnames(m) <- 1:3; write.csv(m, 'a')"), [HEADER, INDEX]),
    "write.table, row names": (lambda: r("rownames(m) <- c(3, 7, 1); write.table(m, 'a')"), [HEADER, INDEX]),
    "pandas, two numbered levels": (
        lambda: NAMED.set_index([[0, 0, 1], [0, 1, 0]]).to_csv("a"),
        [HEADER, INDEX, "column 2"],
    ),
    "pandas, a last row of NaN": (
        lambda: NAMED.reindex([*NAMED.index, "d"]).to_csv("a", index=False),
        [HEADER, "row 5"],
    ),
    "write.csv2": (lambda: r("write.csv2(m, 'a', row.names=FALSE)"), [HEADER]),
    "write.table": (lambda: r("write.table(m, 'a')"), [HEADER, INDEX]),
    "write.table, tabs": (lambda: r("write.table(m, 'a', sep='\\t', quote=FALSE, dec=',')"), [HEADER, INDEX]),
    "write.table, bare": (lambda: r("write.table(m, 'a', dec=',', row.names=FALSE, col.names=FALSE)"), []),
}


@pytest.mark.parametrize("form", WRITERS)
def test_each_tool_gives_the_same_matrix_and_what_is_dropped_is_named(cli, form):
    write, notes = WRITERS[form]
    write()
    assert_array_equal(cli.read("a", 3), M)
    assert [note for note in [HEADER, INDEX, *notes] if (note in cli.messages) != (note in notes)] == [], cli.messages


@pytest.mark.parametrize(
    "text",
    [
        "Results, May 2024\n\nx,y\n1.5,2000\n\n-3,4.25,\n,,\n",
        ";;;\r\n;Run 3;;\r\n;1,5;2.000;\r\n;-3;4,25;\r\n;;;\r\n",
        'sep=,\n1.5,"2,000"\n\u22123,4.25',
        "1,5\t2\u00a0000\n-3\t4,25\n",
        "Experiment results\n  1.5   2.0D+03\n -3\t+4.25\n",
        '"Height\n(cm)",Weight\n1.5, 2e3\n-3, 4.25\n',
        "Run 3\t1.5\t2000\nRun 4\t-3\t4.25\n",
        "Results\n1.5 2000\n-3 4.25\n",
        'name,x,y,kind\n"two\nlines",1.5,2000,a\nb,-3,4.25,c\n',
        '# a 5" disk, "old\n1.5,2000\n# 7,8\n% the rest\n-3,4.25\n',
        "1.5 2000;\n-3 4.25;\n",
        "1.5 | 2000\n-3 | 4.25\n",
    ],
)
def test_what_spreadsheets_and_people_add(cli, text):
    assert_array_equal(cli.read("-", 2, stdin=text.encode()), [[1.5, 2000], [-3, 4.25]])


def test_spaces_between_groups_of_three_digits_part_columns(cli):
    for text in ["\t120 255\n\t100 200\n", "120 255\t\n100 200\t\n", "120 255;\n100 200;\n"]:
        assert_array_equal(cli.read("-", 2, stdin=text.encode()), [[120, 255], [100, 200]])


def test_two_columns_of_small_integers_are_plain_csv(cli):
    assert_array_equal(cli.read("-", 2, stdin=b"1,2\n2,40\n3,6\n"), [[1, 2], [2, 40], [3, 6]])
    assert "note" not in cli.messages


def test_a_header_is_left_out_only_once(cli):
    assert_array_equal(cli.read("-", 1, "--header=yes", stdin=b"x\n1.5\n2.5\n"), [[1.5], [2.5]])
    for flags in [[], ["--header=yes"]]:
        assert_array_equal(cli.read("-", 2, *flags, stdin=b"# a,b\n0,1\n.5,.7\n"), [[0, 1], [0.5, 0.7]])


def through_a_graph(cli, text, dtype, shape):
    graph = {"version": 1, "inputs": [{"name": "x", "dtype": dtype, "shape": shape}], "nodes": [], "outputs": ["x"]}
    Path("graph.json").write_text(json.dumps(graph))
    cli.run("graph", "run", "graph.json", "--in", "x=-", "-o", "x.npy", stdin=text.encode())
    return np.load("x.npy")


def test_special_values_vectors_and_long_integers(cli):
    special = through_a_graph(cli, "NaN,Inf,TRUE\n-inf,nan,Infinity\n", "f32", [2, 3])
    assert_array_equal(special, [[np.nan, np.inf, 1], [-np.inf, np.nan, np.inf]])
    assert through_a_graph(cli, f"5\n{2**53 + 1}\n", "i64", ["n"]).tolist() == [5, 2**53 + 1]
    assert through_a_graph(cli, "2.5", "f64", []).tolist() == 2.5


@pytest.mark.parametrize(
    ("text", "readings"),
    [
        ("0,1,2\n3,4,5\n", {"--header=a=yes": [[3, 4, 5]], "--header=a=no": [[0, 1, 2], [3, 4, 5]]}),
        ("land,2019,2020\nfr,1.5,2\n", {"--header=a=yes": [[1.5, 2]], "--header=a=no": [[2019, 2020], [1.5, 2]]}),
        ("0,1.5\n1,2.5\n", {"--index=a=yes": [[1.5], [2.5]], "--index=a=no": [[0, 1.5], [1, 2.5]]}),
        (
            "1,234.5\n12,345.6\n",
            {"--delimiter=a=none": [[1234.5], [12345.6]], "--delimiter=a=comma": [[1, 234.5], [12, 345.6]]},
        ),
        (
            "1 234,5\n2 345,6\n",
            {"--delimiter=a=none": [[1234.5], [2345.6]], "--delimiter=a=space": [[1, 234.5], [2, 345.6]]},
        ),
        (
            " a b\n7 1.5 2\n3 3.5 4\n",
            {"--index=a=yes": [[1.5, 2], [3.5, 4]], "--index=a=no": [[7, 1.5, 2], [3, 3.5, 4]]},
        ),
        ("0,1\n1.5,2.5\n", {"--header=a=yes": [[1.5, 2.5]], "--header=a=no": [[0, 1], [1.5, 2.5]]}),
        ('"5","7"\n1.5,2\n', {"--header=a=yes": [[1.5, 2]], "--header=a=no": [[5, 7], [1.5, 2]]}),
        (",5,7\na,1.5,2\n", {"--header=a=yes": [[1.5, 2]]}),
        ("Run 3 results\nx y\n1.5 2\n", {"--header=a=yes": [[1.5, 2]]}),
        ("index,x\n0.5,3\n1.5,4\n", {"--index=a=yes": [[3], [4]], "--index=a=no": [[0.5, 3], [1.5, 4]]}),
        ("Index,x\n70,3\n20,4\n", {"--index=a=yes": [[3], [4]], "--index=a=no": [[70, 3], [20, 4]]}),
        (",x\n0.5,3\n1.5,4\n", {"--index=a=yes": [[3], [4]], "--index=a=no": [[0.5, 3], [1.5, 4]]}),
        ('"3" 1.5\n"7" 2\n', {"--index=a=yes": [[1.5], [2]], "--index=a=no": [[3, 1.5], [7, 2]]}),
        ("0,5\n1,7\n2,9\n", {"--index=a=yes": [[5], [7], [9]], "--index=a=no": [[0, 5], [1, 7], [2, 9]]}),
        ("My results\n1 5 6\n2 7 8\n", {"--index=a=yes": [[5, 6], [7, 8]], "--index=a=no": [[1, 5, 6], [2, 7, 8]]}),
        ("Results, run A\n1,20,30\n2,50,60\n", {"--index=a=no": [[1, 20, 30], [2, 50, 60]]}),
        ("k,10,20\na,1.5,2.5\n", {"--header=a=yes": [[1.5, 2.5]], "--header=a=no": [[10, 20], [1.5, 2.5]]}),
        ("1,2\n####,4\n6,7\n", {"--comments=a=yes": [[1, 2], [6, 7]]}),
        ("5kg,1.5\n6kg,2\n", {"--index=a=yes": [[1.5], [2]]}),
        ("price,x\nUSD 5,1.5\nUSD 6,2\n", {"--index=a=yes": [[1.5], [2]]}),
        ("price,x\nUSD500,1.5\nUSD600,2\n", {"--index=a=yes": [[1.5], [2]]}),
        ("price,x\nRs 500,1.5\nRs. 600,2\n", {"--index=a=yes": [[1.5], [2]]}),
        *[
            (f"{form % 500},1.5\n{form % 750},2\n", {"--index=a=yes": [[1.5], [2]]})
            for form in ["Rs\u00a0%s", "-Rs %s", "(USD %s)", "Rs %s/-", "RM%s", "R %s", "Fr. %s", "руб %s", "S/ %s"]
        ],
        (",x,y\nsales,1,2\n% change,3,4\n", {"--comments=a=yes": [[1, 2]], "--comments=a=no": [[1, 2], [3, 4]]}),
        ("# of items,1,2\nsales,3,4\n", {"--comments=a=yes": [[3, 4]], "--comments=a=no": [[1, 2], [3, 4]]}),
        ("2019,5,6\n% change,3,4\n", {"--comments=a=yes": [[2019, 5, 6]]}),
        ("sales 1 2\n% change 3 4\n", {"--comments=a=yes": [[1, 2]]}),
        (
            "1,234,567\n2,345,678\n",
            {"--delimiter=a=none": [[1234567], [2345678]], "--delimiter=a=comma": [[1, 234, 567], [2, 345, 678]]},
        ),
        ("999\n1,234,567\n", {"--delimiter=a=none": [[999], [1234567]]}),
        ("0 1\n1.5 2\n", {"--header=a=yes": [[1.5, 2]], "--header=a=no": [[0, 1], [1.5, 2]]}),
        ("x,y\n-,m\n1.5,2\n", {"--header=a=yes": [[1.5, 2]]}),
        ("1.234;5\n", {"--decimal=a=point": [[1.234, 5]], "--decimal=a=comma": [[1234, 5]]}),
        ("1,234\t5\n", {"--decimal=a=point": [[1234, 5]], "--decimal=a=comma": [[1.234, 5]]}),
        ("3,05\n1,5\n", {"--delimiter=a=none": [[3.05], [1.5]], "--delimiter=a=comma": [[3, 5], [1, 5]]}),
        ("price\n3,5\n1,5\n", {"--delimiter=a=none": [[3.5], [1.5]], "--delimiter=a=comma": [[3, 5], [1, 5]]}),
    ],
)
def test_an_ambiguous_file_names_the_flags_that_settle_it(cli, text, readings):
    Path("a").write_text(text)
    refusal = cli.refusal("a")
    for flag, matrix in readings.items():
        assert flag in refusal
        assert_array_equal(cli.read("a", len(matrix[0]), flag), matrix)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (PLAIN.mask(PLAIN == 0.125).to_csv(), "row 3, column 3 is empty"),
        (NAMED.assign(w=np.nan).to_csv(), "row 2, column 5 is empty"),
        (DATED.diff().to_csv(), "row 2, column 2 is empty"),
        (NAMED.diff().to_csv(), "row 2, column 2 is empty"),
        (PLAIN.diff().to_csv(index=False, header=False), "row 1 has only empty cells"),
        (",3.0,1\n,5.5,2\n", "column 1 has only empty cells"),
        ("1\n\n3\n4\n", "could be a missing value"),
        ("1,2\n#SPILL!,#SPILL!\n", 'row 2, column 1 is "#SPILL!"'),
        ("a,b\ntensor(1.5),2\ntensor(2.5),3\n", 'row 2, column 1 is "tensor(1.5)"'),
        ("np.float64(1.5),np.int64(2)\n4,5\n", 'row 1, column 1 is "np.float64(1.5)"'),
        (PLAIN.to_csv() * 2, "row 5 repeats the header"),
        ("x,y\n,1.5\n,2.5\n", "row 2, column 1 is empty"),
        ("1.5,2,3\n\n4,5\n", "row 3, column 3 is empty"),
        ("1.5,2\n4,5,6\n", "row 1, column 3 is empty"),
        ("1.5,2,3\n7", "row 2, column 2 is empty"),
        ("a,1.5\nb,2,3\n", "row 1, column 3 is empty"),
        ("NA,NA\n1,2\n", 'row 1, column 1 is "NA"'),
        ("#N/A,2\n1,2\n", 'row 1, column 1 is "#N/A"'),
        ("1.5,2,x3\n4,5,6\n", 'row 1, column 3 is "x3"'),
        ("l.5,2,3\n4,5,6\n", 'row 1, column 1 is "l.5"'),
        ("$1.50,2\n$2.50,3\n", 'row 1, column 1 is "$1.50"'),
        ("5%,6%\n1,2\n", 'row 1, column 1 is "5%"'),
        ("1.5,2\n3,4\nMean,6\n", 'row 3, column 1 is "Mean"'),
        ("1kg,2kg\n3,4\n", 'row 1, column 1 is "1kg"'),
        ("a,b\n1.5,\n2.5,\n", "row 2, column 2 is empty"),
        ("a,b,c,d\n1.5,2,,\n3.5,4,,\n", "row 2, column 3 is empty"),
        ("1,2\n3\n", "row 2, column 2 is empty"),
        ("a,1,2\nb,3,4\nsum,7,9\n", 'row 3, "sum,7,9", could be totals or values'),
        ("a,1,2\nb,3,4\nTotal,4,6\n", "could be totals or values"),
        ("x,y\n1.5,2\n,\n3,4\n", "row 3 has only empty cells"),
        ("x\ty\n\t\n3\t4\n", "row 2 has only empty cells"),
        ('x\n1.5\n""\n', "row 3, column 1 is empty"),
        ("x,mass\n1.5,5kg\n2.5,6kg\n", 'row 2, column 2 is "5kg"'),
        ("mass,n\n5 kg,1\n6 kg,2\n", 'row 2, column 1 is "5 kg"'),
        pytest.param("7\t8\n" * 300 + "1,234\t5\n", "--decimal=a=comma", id="a late ambiguous mark"),
        pytest.param("1.500\t8\n" * 300 + "1,5\t5\n", "--decimal=a=comma", id="a late decimal comma"),
        ("name,day,x\na,2024-01-30,1\nTotal,,1\n", "could be totals or values"),
        ("about 1.5,2\nabout 2.5,3\n", 'row 1, column 1 is "about 1.5"'),
        pytest.param("a,1.5\n" * 300 + "7,2\n", '"7" in row 301, column 1', id="a late number among labels"),
        pytest.param("1.5,2\n" * 300 + "1,2,3\n", '"3" in row 301, column 3', id="a late long row"),
        ('1.5,2\n"3,4\n5,6\n', "row 2 opens a quote"),
        ("1.5,2\r\r3,x\r", 'row 3, column 2 is "x"'),
        ("1e999,2\n", '"1e999"'),
        ("1.5;2,5\n", "decimal point"),
        ("only words\n", "no row of numbers"),
        ("1.5,2\n3,\x1b[2J\n", r"\u{1b}[2J"),
    ],
)
def test_a_bad_cell_is_named_by_row_and_column(cli, text, words):
    Path("a").write_text(text)
    assert words in cli.refusal("a")
