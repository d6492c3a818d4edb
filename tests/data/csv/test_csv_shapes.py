"""Tables that are not a plain header over separated rows: no header, aligned columns, R's row names, codes, totals."""

import numpy as np
import pandas as pd
import pytest

import workbench as wb

RNG = np.random.default_rng(0)
ROWS = 400
CARS = pd.DataFrame(
    {
        "economy": RNG.uniform(9, 45, ROWS).round(1),
        "turbo": np.arange(ROWS) % 2,
        "weight": RNG.integers(700, 2500, ROWS),
        "maker": RNG.choice(["ford", "alfa romeo", "de tomaso spa"], ROWS),
    }
)
EXPECTED = wb.Dataset.from_frame(CARS, "turbo")._fingerprint


@pytest.fixture
def load(tmp_path):
    def load(content, target="turbo", **options):
        (tmp_path / "cars.txt").write_text(content, encoding="utf-8")
        return wb.Dataset.from_csv(tmp_path / "cars.txt", target, **options)

    return load


def saved(frame=CARS, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def lines(template, frame=CARS):
    return "".join(template.format(*row) + "\n" for row in frame.itertuples(index=False))


def rows_in(data):
    return len(data.train[1]) + len(data.validation[1])


BODIES = {
    "commas": saved(header=False),
    "commas and spaces": lines("{}, {}, {}, {}"),
    "a comma after each row": lines("{},{},{},{},"),
    "semicolons and decimal commas": saved(header=False, sep=";", decimal=","),
    "Excel's sep line": "sep=;\n" + saved(header=False, sep=";"),
    "tabs": saved(header=False, sep="\t"),
    "aligned, with a tab before quoted text": lines('{:<7}{:<4}{:<8}\t"{}"'),
    "aligned to the right, with spaces at the end": lines('{:>7}{:>4}{:>8} "{}"  '),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_file_without_a_header_is_read_whole(load, name):
    data = load(BODIES[name], 1, header=False)
    assert data._fingerprint == EXPECTED
    assert data.encoder.table["column"].unique().tolist() == ["0", "2", "3"]
    np.testing.assert_array_equal(data.encoder(CARS.set_axis(range(4), axis=1)).shape, (ROWS, 5))


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize("target", [0, "0", 1, 3, CARS.weight[0], "ford", "turbo"])
def test_a_first_row_of_data_is_never_taken_for_a_header(load, name, target):
    with pytest.raises(ValueError, match=r"line [12] looks like data. Pass header=False .* from 0 to [34]"):
        load(BODIES[name], target)


@pytest.mark.parametrize("target", [0, 1])
def test_a_row_below_the_header_is_not_taken_for_it_either(load, target):
    with pytest.raises(ValueError, match=f"target {target} is not among the columns .* 'economy', 'turbo'"):
        load(saved(), target)


@pytest.mark.parametrize(
    ("names", "target"),
    [
        ([0, 1, 2, 3], 1),
        ([1, 2, 3, "maker"], 2),
        ([2019, 2020, 2021, "maker"], 2020),
        ([9.5, "turbo", 900, 4], "turbo"),
    ],
    ids=str,
)
def test_numbers_may_name_columns(load, names, target):
    assert load(saved(CARS.set_axis(names, axis=1)), target)._fingerprint == EXPECTED


def test_header_settles_a_first_row_that_could_be_either(load):
    content = "0,1\n" + "1,0\n0,1\n1,1\n" * 10
    with pytest.raises(ValueError, match="looks like data"):
        load(content, 1)
    assert [rows_in(load(content, 1, header=header)) for header in (True, False)] == [30, 31]


def test_without_a_header_drop_and_a_second_file_go_by_position_too(load, tmp_path):
    (tmp_path / "more.txt").write_text(saved(CARS[:50], header=False))
    data = load(BODIES["commas"], 1, header=False, drop=[3], validation=tmp_path / "more.txt")
    assert data.input_shape == (2,)
    np.testing.assert_array_equal(data.validation[0], data.train[0][:50])


def test_without_a_header_no_line_is_skipped(load):
    with pytest.raises(ValueError, match=r"line 1 .* has 2 cells, but most rows have 4"):
        load("12.5,1\n" + BODIES["commas"], 1, header=False)


def test_header_is_true_false_or_none(load):
    with pytest.raises(TypeError, match=r"header \(0\) must be True or False"):
        load(saved(), header=0)


def to_tab_stops(cells):
    return "".join(f"{cell}" + "\t" * (3 - len(str(cell)) // 4) for cell in cells[:-1]) + f'"{cells[-1]}"\n'


ALIGNED = {
    "spaces": "economy  turbo weight  maker\n" + lines('{:<9}{:<6}{:<8}"{}"'),
    "right": " economy turbo  weight maker \n" + lines('{:>8}{:>6}{:>8} "{}" '),
    "spaces and a tab": "economy  turbo weight\tmaker\n" + lines('{:<9}{:<6}{:<8}\t"{}"'),
    "tab stops": "".join(map(to_tab_stops, [list(CARS), *CARS.itertuples(index=False)])),
    "savetxt": "# economy turbo weight maker\n" + lines('{} {} {} "{}"'),
    "title": "Cars that may have a turbo\n\neconomy turbo weight maker\n" + lines('{} {} {} "{}"'),
}


@pytest.mark.parametrize("name", ALIGNED)
@pytest.mark.parametrize("options", [{}, {"sep": " "}, {"sep": r"\s+"}], ids=str)
def test_aligned_columns(load, name, options):
    assert load(ALIGNED[name], **options)._fingerprint == EXPECTED


def test_an_aligned_row_with_a_gap_is_refused(load):
    with pytest.raises(ValueError, match=f"line {ROWS + 2} .* has 3 cells"):
        load(ALIGNED["spaces"] + "12.5     1     900     \n")


def test_spaces_in_the_cells_of_a_file_of_tabs_separate_nothing(load):
    frame = pd.DataFrame(
        {"room name": [f"Room {i % 3}" for i in range(60)], "area": RNG.random(60), "turbo": [0, 1] * 30}
    )
    assert load(saved(frame, sep="\t")).encoder.table["category"].tolist()[:3] == ["Room 0", "Room 1", "Room 2"]


@pytest.mark.parametrize("sep", [" ", "\t", ",", ";"])
@pytest.mark.parametrize("row_name", ['"{}"', "{}", '"Car {}"', "car{}"])
def test_a_table_from_r_has_its_row_names_left_out(load, sep, row_name):
    named = CARS.copy()
    named.insert(0, "row", range(1, ROWS + 1))
    content = (
        sep.join(f'"{name}"' for name in CARS) + "\n" + lines(sep.join([row_name, "{}", "{}", "{}", '"{}"']), named)
    )
    with pytest.warns(UserWarning, match="Left out of the inputs: 'Unnamed: 0'"):
        assert load(content)._fingerprint == EXPECTED


def test_unquoted_decimal_commas_are_not_row_names(load):
    content = "price,turbo\n" + "".join(f"{price},5,{price % 2}\n" for price in RNG.permutation(50) + 100)
    with pytest.raises(ValueError, match=r"line 2 .* has 3 cells"):
        load(content)


def with_column(cells):
    return saved(CARS.assign(ticket=cells))


@pytest.mark.parametrize("every", [4, 50])
def test_a_column_of_codes_is_left_out(load, every):
    tickets = [f"{'PC ' if row % every == 0 else ''}{17000 + row // 2}" for row in range(ROWS)]
    with pytest.warns(UserWarning, match=r"Left out of the inputs: 'ticket' \(codes such as 'PC 17000'"):
        assert load(with_column(tickets))._fingerprint == EXPECTED
    with pytest.warns(UserWarning, match="Left out of the inputs: 'ticket'"):
        assert wb.Dataset.from_frame(CARS.assign(ticket=tickets), "turbo")._fingerprint == EXPECTED


def test_a_few_codes_that_repeat_are_categories(load):
    with pytest.warns(UserWarning, match="'ticket' is read as categories"):
        data = load(with_column([f"{'V' if row % 30 < 6 else ''}{row % 30}" for row in range(ROWS)]))
    assert data.input_shape == (5 + 30,)


@pytest.mark.parametrize("stray", ["{} kg", "<{}"])
def test_quantities_with_a_unit_or_a_bound_are_no_codes(load, stray):
    with pytest.raises(ValueError, match="which is not a number"):
        load(with_column([stray.format(row) if row % 4 == 0 else row for row in range(ROWS)]))


SUMS = CARS.drop(columns="maker").sum()


@pytest.mark.parametrize(
    "row", ["{economy},{turbo:.0f},{weight:.0f},Total", "{economy:.0f},,,Grand total:", "Total,,{weight:.0f},"]
)
def test_a_last_row_of_sums_is_dropped(load, row):
    with pytest.warns(UserWarning, match=f"Dropped the last row: line {ROWS + 2} .* sums"):
        assert load(saved() + row.format(**SUMS) + "\n")._fingerprint == EXPECTED


def test_a_maker_called_total_is_a_sample(load):
    assert rows_in(load(saved() + "20.5,1,900,Total\n", drop=["maker"])) == ROWS + 1


def test_a_total_whose_numbers_are_large_but_not_the_sums_is_pointed_out(load):
    with pytest.warns(UserWarning, match="used as a sample, .* row of totals"):
        assert rows_in(load(saved() + f"{SUMS.economy},1,90000,Total\n", drop=["maker"])) == ROWS + 1


def test_an_aligned_header_with_a_space_in_a_name_is_refused(load):
    with pytest.raises(ValueError, match=r"line 2 .* has 4 cells, but the header on line 1 names 5"):
        load(ALIGNED["spaces"].replace("economy", "fuel economy"))
