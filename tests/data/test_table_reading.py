"""A table gives the same fit in every container type and file format."""

import datetime
import gzip

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latentmc import InputError, fit
from support import simulate_grouped_data

FORMULA = "y ~ x + (1|g)"
GRADES = ["low", "Mid", "high"]  # not in alphabetical order
FIRST_ID = 9_007_199_254_740_990  # 2**53 − 2: float64 cannot represent every larger id


@pytest.fixture
def data(rng):
    rows = simulate_grouped_data(rng, groups=12, size=6).round(3)
    return rows.assign(y=(rows["eta"] + rng.normal(size=72)).round(3)).drop(columns="eta")


def fit_table(data, formula=FORMULA, family="gaussian"):
    """Return a dict of the estimates, the log-likelihood and the row count."""
    result = fit(data, formula, family=family)
    estimates = dict(zip(result.parameters["name"], result.parameters["estimate"], strict=True))
    return estimates | {"loglik": result.loglik, "rows": result.rows}


def make_approx(expected):
    return pytest.approx(expected, rel=1e-6, abs=1e-6)


def write_file(text, directory, file_name="d.csv"):
    (directory / file_name).write_text(text, encoding="utf-8")
    return directory / file_name


def generate_columns(rng, row_count=96):
    """Return a dict of lists, each with None in up to two rows."""
    group = np.arange(row_count) % 12
    days = rng.integers(0, 400, row_count).tolist()
    columns = {
        "y": (rng.normal(size=row_count) + 2 * rng.normal(size=12)[group]).round(4).tolist(),
        "x": rng.normal(size=row_count).round(3).tolist(),
        "dose": rng.choice([1, 10, 100], row_count).tolist(),
        "flag": (rng.random(row_count) < 0.5).tolist(),
        "word": rng.choice(["null", "N/A", "wt"], row_count).tolist(),
        "grade": rng.choice(GRADES, row_count).tolist(),
        "day": [datetime.date(2021, 1, 1) + datetime.timedelta(day) for day in days],
        "id": (FIRST_ID + group).tolist(),
    }
    for column in columns.values():
        for row in rng.integers(row_count, size=rng.integers(3)):
            column[row] = None
    return columns


def iter_containers(columns, directory):
    """Yield each container of `columns`, and whether it preserves the level order of `grade`."""
    table = pa.table(columns)
    frame = table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
    frame = frame.assign(grade=pd.Categorical(frame["grade"], GRADES))
    polars_frame = pl.DataFrame(columns).cast({"grade": pl.Enum(GRADES), "word": pl.Categorical})
    yield columns, False
    yield table, False
    yield frame, True
    yield frame.assign(day=pd.to_datetime(frame["day"]), dose=frame["dose"].astype(float)), True
    yield frame.set_index("id"), True
    yield frame.set_axis(np.arange(len(frame))[::-1] // 2).convert_dtypes(), True
    yield polars_frame, True
    for write_parquet, ordered in [
        (lambda path: pq.write_table(table, path, row_group_size=40), False),
        (lambda path: frame.set_index("id").to_parquet(path, row_group_size=40), True),
        (frame.set_axis(np.arange(len(frame)) ** 2).to_parquet, True),
        (polars_frame.write_parquet, True),
    ]:
        write_parquet(directory / "d.parquet")
        yield directory / "d.parquet", ordered
    float_frame = frame.assign(dose=frame["dose"].astype(float))
    for text in (
        float_frame.to_csv(),
        polars_frame.write_csv(),
        float_frame.to_csv(sep=";", decimal=",", na_rep="NA"),
    ):
        yield write_file(text, directory), False


TERMS = [
    "x", "flag", "word", "grade", "day", "factor(dose)", "x:flag", "word * flag", "I(flag + x)",
    "scale(day)", "poly(x, 2)", "I(day > '2021-06-01')", "as.numeric(flag):dose", "grade / x",
    "I(word == 'N/A'):x", "ifelse(is.na(x), 0, x^2)", ". - id",
]  # fmt: skip


@pytest.mark.slow
@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    st.integers(0, 2**32),
    st.sampled_from(["y ~", "y ~ 0 +", "log(y + 20) ~"]),
    st.lists(st.sampled_from(TERMS), min_size=1, max_size=3, unique=True),
    st.sampled_from(["", "+ (1|id)"]),
)
def test_fit_is_identical_for_every_container(tmp_path_factory, seed, prefix, terms, random_term):
    columns = generate_columns(np.random.default_rng(seed))
    formula = f"{prefix} {' + '.join(terms)} {random_term}"

    def try_fit_table(data):
        try:
            return fit_table(data, formula)
        except InputError as error:
            assert "collinear" in str(error) or "would be called" in str(error)  # noqa: PT017
            return {}

    summaries = {False: [], True: []}
    for container, ordered in iter_containers(columns, tmp_path_factory.mktemp("containers")):
        summaries[ordered].append(try_fit_table(container))
    for first, *others in summaries.values():
        assert others == [make_approx(first)] * len(others)
    assert summaries[True][0].get("loglik", 0) == make_approx(summaries[False][0].get("loglik", 0))


def test_column_types_are_encoded_consistently_in_every_container(rng, tmp_path):
    columns = generate_columns(rng)
    complete_rows = [row for row in zip(*columns.values(), strict=True) if None not in row]
    y, x, _, flag, word, grade, day, _ = map(np.array, zip(*complete_rows, strict=True))
    days = [(date - datetime.date(1970, 1, 1)).days for date in day]
    matrix = np.column_stack([x**0, flag, word == "null", word == "wt", days, grade == "Mid"])
    for container, ordered in iter_containers(columns, tmp_path):
        level = "high" if ordered else "low"
        beta = np.linalg.lstsq(np.column_stack([matrix, grade == level]), y)[0]
        names = ["intercept", "flagTRUE", "wordnull", "wordwt", "day", "gradeMid", f"grade{level}"]
        summary = fit_table(
            container, "y ~ flag + word + day + grade + x - x + dose - dose + id - id"
        )
        assert [summary[name] for name in names] == pytest.approx(beta, rel=1e-6)
        effects = fit(container, "y ~ (1|id)", family="gaussian").effects
        assert list(effects["level"]) == [str(FIRST_ID + group) for group in range(12)]


def test_categorical_response_preserves_level_order(rng, tmp_path):
    data = simulate_grouped_data(rng)
    labels = pd.Categorical(np.where(data["y"], "cured", "ill"), ["ill", "cured"])
    data.assign(y=labels).to_parquet(tmp_path / "d.parquet")
    expected = make_approx(fit_table(data, family="bernoulli"))
    assert fit_table(data.assign(y=labels), family="bernoulli") == expected
    assert fit_table(tmp_path / "d.parquet", family="bernoulli") == expected
    assert fit_table(data.assign(y=data["y"] + 1), "factor(y) ~ x + (1|g)", "binomial") == expected


def test_numeric_categorical_remains_factor_in_parquet(data, tmp_path):
    data = data.assign(k=pd.Categorical(np.arange(72) % 3), t=range(72)).set_index("t")
    data.to_parquet(tmp_path / "d.parquet")
    expected = fit_table(data, "y ~ k + t")
    assert ("k2" in expected, fit_table(tmp_path / "d.parquet", "y ~ k + t")) == (
        True,
        make_approx(expected),
    )


def test_ids_rounded_by_float_conversion_are_rejected(data, tmp_path):
    with pytest.raises(InputError, match="may have merged labels; store g as text"):
        fit_table(data.assign(g=data["g"] + float(FIRST_ID)))
    with pytest.raises(InputError, match="may have merged labels"):
        fit_table(data.assign(g=pd.Categorical(data["g"] + float(FIRST_ID))))
    rounded = data.assign(g=[f"1.2345{g % 3}E+15" for g in data["g"]])
    with pytest.raises(InputError, match=r"row 2 .*has lost digits"):
        fit_table(write_file(rounded.to_csv(index=False), tmp_path))


@pytest.mark.parametrize("marker", [".", "N/A", "NaN", "null", "#N/A"])
@pytest.mark.parametrize("column_name", ["x", "g"])
def test_missing_value_markers_in_numeric_column_are_recognised(column_name, marker, data):
    is_missing = np.arange(72) % 3 > 0
    assert fit_table(
        data.assign(**{column_name: data[column_name].astype(str).mask(is_missing, marker)})
    ) == make_approx(fit_table(data[~is_missing]))


def test_dot_in_text_column_is_missing(data):
    labelled = data.assign(g=[f"site {g}" for g in data["g"]])
    assert fit_table(labelled.replace("site 3", ".")) == make_approx(
        fit_table(labelled[labelled["g"] != "site 3"])
    )


@pytest.mark.parametrize(
    ("raw_values", "message"),
    [
        (["?"] * 60 + list("123456789012"), r"row 1 \(and 59 more\), x: '\?' is not a finite"),
        (["10%", "20%", "35%"] * 24, "'10%' is not a finite number; for categories write factor"),
        (["1,234.5", "987.1", "2,000.0"] * 24, "'1,234.5' is not a finite number"),
        (["01/02/2024", "03/02/2024"] * 36, "'01/02/2024' is not a date written as 2021-03-31"),
        (["2-Mar-21", "9-Mar-21"] * 36, "is not a date"),
        (["2021-02-28"] * 71 + ["2021-02-30"], "row 72, x: '2021-02-30' is not a date"),
        (["a", "b"] * 35 + ["a", "b\u200b"], r"row 72, x: 'b\\u200b' differs from 'b' only by"),
    ],
)
def test_malformed_values_are_rejected_instead_of_forming_factor(raw_values, message, data):
    with pytest.raises(InputError, match=message):
        fit_table(data.assign(x=raw_values))


def test_group_labels_differing_by_invisible_characters_are_rejected(data):
    labels = [f"plot {g}" for g in data["g"]]
    labels[40] = labels[40].replace(" ", " \u00ad")
    with pytest.raises(InputError, match=r"row 41, g: .* only by invisible characters"):
        fit_table(data.assign(g=labels))


@pytest.mark.parametrize("label", ["Total", "all", ""])
def test_totals_row_is_rejected(label, data, tmp_path):
    data = data.abs().assign(g=[f"plot {g}" for g in data["g"]])
    totals = f"{data['y'].sum():.3f},{data['x'].sum():.3f},{label}\n,,\n"
    with pytest.raises(InputError, match="row 74, the last, holds totals"):
        fit_table(write_file(data.to_csv(index=False) + totals, tmp_path))


def test_level_named_total_in_last_row_is_accepted(data):
    labels = np.where(data["x"] > data["x"].iloc[-1], "partial", "total")
    assert fit_table(data.assign(x=labels))["rows"] == 72


def test_r_exports_and_gzip_files_are_read(data, tmp_path):
    data = data.assign(g=[f"plot {g}" for g in data["g"]]).set_axis(map(str, range(1, 73)))
    formula = "y ~ . - g + (1|g)"
    r_csv_text = data.to_csv(quoting=2)
    r_table_text = data.to_csv(quoting=2, sep=" ", index_label=False)
    (tmp_path / "d.csv.gz").write_bytes(gzip.compress(r_csv_text.encode()))
    expected = make_approx(fit_table(data))
    assert fit_table(write_file(r_csv_text, tmp_path), formula) == expected
    assert fit_table(write_file(r_table_text, tmp_path, "d.txt"), formula) == expected
    assert (
        fit_table(write_file(data.to_csv(sep="\t", index_label=False), tmp_path), formula)
        == expected
    )
    assert fit_table(tmp_path / "d.csv.gz", formula) == expected
    with pytest.raises(InputError, match="row 2 has more cells than the header"):
        fit_table(write_file(data.assign(k=1).to_csv(index=False).replace(",k", ""), tmp_path))


def test_missing_values_in_single_column_csv_are_preserved(rng, tmp_path):
    counts = pd.DataFrame({"y": rng.poisson(np.tile(np.repeat([2, 9], 10), 3)).astype(float)})
    counts.loc[[9, 10, 30], "y"] = np.nan
    csv_path = write_file(counts.to_csv(index=False), tmp_path)
    assert fit(csv_path, model="poisson_hmm").loglik == fit(counts, model="poisson_hmm").loglik


def test_zoned_dates_and_periods_match_their_formatted_values(data, tmp_path):
    days = pd.date_range("2021-03-01", periods=72)
    localised = data.assign(d=days.tz_localize("Europe/Berlin"), m=days.to_period("M"))
    localised.to_parquet(tmp_path / "d.parquet")
    formula = "y ~ d + I(d >= '2021-03-09') + m"
    expected = fit_table(data.assign(d=days, m=days.strftime("%Y-%m")), formula)
    for container in (localised, tmp_path / "d.parquet", write_file(localised.to_csv(), tmp_path)):
        assert fit_table(container, formula) == make_approx(expected)


def test_string_comparison_uses_raw_text(data):
    codes = np.arange(72) % 3
    data = data.assign(k=np.array(["01", "02", "10"])[codes], f=np.where(codes == 1, "F", "T"))
    expected = make_approx(fit_table(data.assign(k=codes != 1), "y ~ k")["loglik"])
    assert fit_table(data, "y ~ I(k %in% c('01', '10'))")["loglik"] == expected
    assert fit_table(data, "y ~ I(f == 'T')")["loglik"] == expected


def test_polars_columns_and_named_series_are_read(rng):
    columns = generate_columns(rng)
    frame = pl.DataFrame(columns).cast({"grade": pl.Enum(GRADES), "word": pl.Categorical})
    formula = "y ~ grade + word + (1|id)"
    assert fit_table(frame.to_dict() | {"y": columns["y"]}, formula) == make_approx(
        fit_table(frame, formula)
    )
    assert fit_table(pd.Series(columns["y"], name="y"), "y ~ 1") == make_approx(
        fit_table(frame, "y ~ 1")
    )
    for unreadable in (frame["y"], "no such file.csv"):
        with pytest.raises(InputError, match="cannot be read"):
            fit_table(unreadable)


def test_missing_field_and_unclosed_quote_are_rejected_but_multiline_field_is_read(data, tmp_path):
    incomplete = data.assign(x=data["x"].mask(data.index == 4), z=1.5)
    with pytest.raises(InputError, match="row 6 lacks a cell"):
        fit_table(write_file(incomplete.to_csv(sep=" ", index=False), tmp_path))
    annotated = data.assign(note=["a"] * 9 + ["?big"] + ["a"] * 50 + ["?small"] + ["a"] * 11)
    with pytest.raises(InputError, match='line 11 has a " that is not closed'):
        fit_table(write_file(annotated.to_csv(index=False).replace("?", '"'), tmp_path))
    multiline = annotated.replace("?big", "a, b,\nc, d")
    assert fit_table(write_file(multiline.to_csv(index=False), tmp_path)) == make_approx(
        fit_table(data)
    )


def test_totals_row_is_rejected_for_columns_with_mixed_signs(rng):
    for _ in range(20):
        data = pd.DataFrame({"y": rng.poisson(3, 60), "x": rng.normal(size=60)})
        data.loc["Total"] = data.sum()
        for table in (data, data.reset_index(drop=True).round(3), data.assign(x=np.arange(61))):
            with pytest.raises(InputError, match="row 61, the last, holds totals"):
                fit_table(table, "y ~ x")
