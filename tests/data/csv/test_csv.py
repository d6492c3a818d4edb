import re

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench._data.cells import parse_number

RNG = np.random.default_rng(0)
ROWS = 400  # more than the reader samples, so that a fault in the last rows is found by the full read
FRAME = pd.DataFrame(
    {
        "body mass": RNG.normal(4000, 900, ROWS).round(1),
        "région": RNG.choice(["Zürich", "Nord, Est", 'the "bay"; west'], ROWS),
        "tagged": RNG.choice([True, False], ROWS),
        "species": RNG.choice(["Adélie", "Gentoo"], ROWS),
        "change": RNG.normal(0, 3, ROWS).round(2),
    }
)
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
HEADER, _, BODY = CLEAN.partition("\n")


def saved(frame=FRAME, **options):
    return frame.to_csv(index=False, lineterminator="\n", **options)


def with_mass(write):
    return FRAME.assign(**{"body mass": FRAME["body mass"].map(write)})


@pytest.fixture
def load(tmp_path):
    def load(content, target="species", **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return wb.Dataset.from_csv(path, target, **options)

    return load


SAME_DATA = {
    "clean": CLEAN,
    "semicolons and decimal commas": saved(sep=";", decimal=","),
    "semicolons and points": saved(sep=";"),
    "quoted decimal commas": saved(decimal=","),
    "tabs": saved(sep="\t"),
    "pipes": saved(sep="|"),
    "all quoted": saved(quoting=1),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": saved(sep="\t").replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "UTF-32": CLEAN.encode("utf-32"),
    "Windows-1252 from DOS": CLEAN.encode("cp1252") + b"\x1a",
    "decomposed accents": CLEAN.replace("é", "e\N{COMBINING ACUTE ACCENT}"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "title": f"Penguins\nSpecies, by island\n\n{CLEAN}",
    "padded title": f"Species,,,,\nSaved,2024,,,\n,,,,\n{CLEAN}",
    "Excel's sep line": "sep=;\n" + saved(sep=";"),
    "savetxt's header": f"# {CLEAN}",
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "separator after each row": CLEAN.replace("\n", ",\n"),
    "separators after the last row": CLEAN.rstrip() + ",,,\n",
    "empty first column": "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "names": " Body_Mass ,RÉGION, tagged , Species ,change\n" + BODY,
    "padded cells": saved(sep="|").replace("|", " | "),
    "upper-case booleans": CLEAN.replace("True", "TRUE").replace("False", "FALSE"),
    "thousands": saved(with_mass("{:,}".format)),
    "German thousands": saved(with_mass(lambda v: f"{v:_}".replace(".", ",").replace("_", ".")), sep=";", decimal=","),
    "currency": saved(with_mass("${:,.2f}".format)),
    "typeset minus": CLEAN.replace(",-", ",\N{MINUS SIGN}"),
}


@pytest.mark.parametrize("name", SAME_DATA)
def test_a_file_as_people_save_it_gives_the_frames_data(load, name):
    data, expected = load(SAME_DATA[name]), wb.Dataset.from_frame(FRAME, "species")
    assert data._fingerprint == expected._fingerprint
    pd.testing.assert_frame_equal(data.encoder.table.iloc[:, 1:], expected.encoder.table.iloc[:, 1:])
    np.testing.assert_array_equal(data.encoder(FRAME), expected.encoder(FRAME))


LAST = ROWS + 2
REFUSED = {
    "short row": (CLEAN + "1.5,Zürich,True,Gentoo\n", f"line {LAST} .* has 4 cells, but the header on line 1 names 5"),
    "long row": (CLEAN + "1,5,Zürich,True,Gentoo,2\n", f"line {LAST} .* has 6 cells"),
    "long first row": (f"{HEADER}\n1,5,Zürich,True,Gentoo,2\n{BODY}", "line 2 .* has 6 cells"),
    "footer": (CLEAN + "\nSaved on Monday\n", f"line {LAST + 1} .* has 1 cell"),
    "second header": (CLEAN + CLEAN, f"line {LAST} .* holds 'body mass', which is not a number"),
    "slip": (f"Title\n\n{CLEAN}\n1O.5,Zürich,True,Gentoo,2\n", f"line {LAST + 3} .* 'body mass', holds '1O.5'"),
    "slip after a cell of two lines": (CLEAN + '1,"a\nb",True,Gentoo,2\nx,a,True,Gentoo,2\n', f"line {LAST + 2} "),
    "two decimal marks": (CLEAN + '"1,5",Zürich,True,Gentoo,2\n', f"line {LAST} .* decimal mark is '.'"),
    "two units": (CLEAN + "5%,Zürich,True,Gentoo,2\n", f"line {LAST} .* another unit"),
    "infinity": (CLEAN + "inf,Zürich,True,Gentoo,2\n", f"line {LAST} .* is inf"),
    "open quote": (CLEAN + '1,Zürich,True,Gentoo,"2\n', f"line {LAST} .* never closed"),
    "quotes that pair up": (CLEAN + '1,"a,True,Gentoo,2\n1,b",True,Gentoo,2\n', f"line {LAST} .* swallows"),
    "NUL": (CLEAN + "1\x002,Zürich,True,Gentoo,2\n", f"line {LAST} .* NUL"),
    "no known encoding": (CLEAN.encode("cp1252") + b"1,\x81,True,Gentoo,2\n", f"line {LAST} .* encoding="),
    "same name twice": (CLEAN.replace("tagged", "change"), "more than one column named 'change'"),
    "no header": (BODY, "target 'species' is not among the columns"),
    "other separator": ("a:species\n1:x\n", "pass sep="),
    "two separators": ("a,species,b;species;c\n1,2,3;4;5\n", "could be separated by ',' or ';'"),
    "header only": (HEADER, "no rows below its header on line 1"),
    "empty": ("\n \n", "is empty"),
    "workbook": (b"PK\x03\x04 and so on", "Excel workbook"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_doubtful_file_is_refused_with_its_line(load, name):
    content, message = REFUSED[name]
    with pytest.raises(ValueError, match=message):
        load(content)


def column_of(data):
    mean, scale = data.encoder.table.loc[0, ["mean", "scale"]]
    return sorted(np.concatenate([data.train[0], data.validation[0]])[:, 0] * scale + mean)


@pytest.mark.parametrize(("mark", "other"), [".,", ",."])
def test_a_mark_that_may_be_either_needs_decimal(load, mark, other):
    content = "a;species\n" + f"1{mark}250;x\n2{mark}500;y\n" * 2
    with pytest.raises(ValueError, match=rf"line 2 .* column 'a', holds '1{re.escape(mark)}250'.*decimal="):
        load(content)
    assert column_of(load(content, decimal=mark)) == pytest.approx([1.25, 1.25, 2.5, 2.5])
    assert column_of(load(content, decimal=other)) == pytest.approx([1250, 1250, 2500, 2500])


def test_a_decimal_mark_is_learnt_from_any_column_and_any_row(load):
    data = load("a;species\n" + "1.000;1\n2.000;2\n" * 400 + "3.000;2,5\n")
    assert data.classes is None
    assert column_of(data)[-2:] == pytest.approx([2000, 3000])


def test_three_decimals_are_no_doubt_in_a_file_of_commas(load):
    assert column_of(load("a,species\n" + "1.250,x\n2.500,y\n" * 2)) == pytest.approx([1.25, 1.25, 2.5, 2.5])


def test_a_dropped_column_is_never_judged(load):
    notes = RNG.choice(["1,5", "2,25", "oops"], ROWS)
    assert load(saved(FRAME.assign(notes=notes)), drop=["Notes"])._fingerprint == load(CLEAN)._fingerprint


def test_missing_values_in_their_usual_spellings(load):
    extra = "".join(f"{mark},Zürich,True,Gentoo,\n" for mark in ("", "NA", "n/a ", "?", "-", "#N/A"))
    with pytest.warns(UserWarning, match="Filled|Dropped") as caught:
        load(CLEAN + extra + "1,Zürich,True,NA,2\n")
    dropped, filled = (str(warning.message) for warning in caught)
    assert f"1 row of table.csv with no 'species', the first at line {LAST + 6}" in dropped
    assert "6 in 'body mass', 6 in 'change'" in filled


def test_a_last_row_that_may_hold_averages_is_pointed_out(load):
    with pytest.warns(UserWarning, match=f"line {LAST} .* row of averages"):
        load(CLEAN + "4000,Average,True,Gentoo,0\n", drop=["région"])


def test_a_last_row_of_averages_is_dropped(load):
    means = FRAME.mean(numeric_only=True)
    with pytest.warns(UserWarning, match=f"Dropped the last row: line {LAST} .* means"):
        data = load(CLEAN + f"{means['body mass']:.0f},Average,,,{means['change']:.2f}\n")
    assert data._fingerprint == load(CLEAN)._fingerprint


def test_none_and_the_code_na_are_categories(load):
    data = load("pain,region,species\n" + "None,NA,x\nMild,EU,y\n" * 10)
    assert data.encoder.table["category"].tolist() == ["Mild", "None", "EU", "NA"]


@pytest.mark.parametrize("slip", ["GENTOO", "Gentoo.", "\N{FULLWIDTH LATIN CAPITAL LETTER G}entoo"])
def test_labels_that_look_alike_are_pointed_out(load, slip):
    with pytest.warns(UserWarning, match=f"'species' has values that look alike.*{slip}"):
        data = load(CLEAN + f"1,Zürich,True,{slip},2\n")
    assert data.classes.tolist() == load(CLEAN).classes.tolist()


def test_two_common_spellings_of_a_label_are_refused_unless_they_are_said_to_be_classes(load):
    text = "a,species\n" + "0.5,AaBb\n1.5,aabb\n" * 10
    with pytest.raises(ValueError, match="'aabb', 'AaBb', which look alike"):
        load(text)
    with pytest.warns(UserWarning, match="kept as different"):
        assert load(text, task="classification").classes.tolist() == ["AaBb", "aabb"]


@pytest.mark.parametrize(("cells", "classes"), [("3 7", [3, 7]), ("true FALSE", [False, True]), ("1.0 2.0", [1, 2])])
def test_labels_get_their_natural_type(load, cells, classes):
    data = load("a,species\n" + "".join(f"0.5,{cell}\n\n" for cell in cells.split() * 5))
    assert repr(data.classes.tolist()) == repr(classes)


def test_the_index_that_pandas_writes_is_left_out(load):
    with pytest.warns(UserWarning, match="Left out of the inputs: 'Unnamed: 0'"):
        assert load(FRAME.to_csv())._fingerprint == load(CLEAN)._fingerprint


@pytest.mark.parametrize(("word", "encoding"), [("Москва", "cp1251"), ("東京都", "shift_jis"), ("Wrocław", "cp1250")])
def test_another_code_page_is_read_when_it_is_named(load, word, encoding):
    content = ("a,species\n" + f"0.5,{word}\n1.5,x\n" * 5).encode(encoding)
    assert word in load(content, encoding=encoding).classes
    assert word.encode(encoding).decode("cp1252") in load(content).classes


def test_a_named_encoding_must_fit_every_line(load):
    with pytest.raises(ValueError, match=r"line 40\d .* not valid utf-8"):
        load(CLEAN.encode() + BODY.encode("cp1252"), encoding="utf-8")


def test_validation_may_be_a_second_file(load, tmp_path):
    (tmp_path / "more.csv").write_bytes(saved(FRAME[:50].iloc[:, ::-1], sep=";", decimal=",").encode())
    data = load(CLEAN, validation=tmp_path / "more.csv")
    np.testing.assert_array_equal(data.validation[0], data.train[0][:50])


@pytest.mark.parametrize("option", [{"sep": "::"}, {"decimal": "x"}, {"encoding": "klingon"}])
def test_a_bad_option_is_named(load, option):
    with pytest.raises(ValueError, match=rf"{next(iter(option))} \("):
        load(CLEAN, **option)


def test_sizes_past_the_limits_are_refused(load, tmp_path):
    with pytest.raises(ValueError, match="10,001 columns, over the limit of 10,000"):
        load(",".join(map(str, range(10_000))) + ",species\n")
    with pytest.raises(ValueError, match=r"line 1 .* over the limit"):
        load("a," * 2**20)
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(ValueError, match=r"over the limit of 1\.00 GiB"):
        wb.Dataset.from_csv(tmp_path / "huge.csv", "species")


@pytest.mark.parametrize(
    ("text", "decimal", "value"),
    [
        ("1 234,5", ",", 1234.5),
        ("1'234.5", ".", 1234.5),
        ("12,34,567", ".", 1234567),
        ("(12.5)", ".", -12.5),
        ("12.5-", ".", -12.5),
        ("-$3", ".", -3),
        (",5E-1", ",", 0.05),
        ("\N{FULLWIDTH DIGIT ONE}\N{FULLWIDTH FULL STOP}5", ".", 1.5),
        ("0,123", ".", None),
        ("1,23", ".", None),
        ("01.02.2024", ",", None),
        ("1_000", ".", None),
        ("10²", ".", None),
    ],
)
def test_notations(text, decimal, value):
    number = parse_number(text, decimal)
    assert (number and number.value) == value


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
@pytest.mark.parametrize("word", ["Málaga", "crème", "São Paulo", "Tromsø", "naïve", "Forlì", "25°C", "€", "µg/m³"])
@pytest.mark.parametrize("plain_rows", [0, 40_000])
def test_western_text_is_read_however_little_of_it_there_is(load, encoding, word, plain_rows):
    content = "a,species\n" + "1.5,x\n" * plain_rows + f"0.5,{word}\n1.5,x\n" * 5
    assert word in load(content.encode(encoding)).classes
