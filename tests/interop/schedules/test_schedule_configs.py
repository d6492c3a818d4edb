import json
import warnings

import numpy as np
import pytest

import workbench as wb
from workbench.interop import schedule_from_config, schedule_to_tfmot


def polynomial_decay(**changes):
    config = {"initial_sparsity": 0.0, "final_sparsity": 0.9, "power": 3, "begin_step": 100, "end_step": 600}
    return {"class_name": "PolynomialDecay", "config": config | {"frequency": 50} | changes}


def constant_sparsity(**config):
    return {"class_name": "ConstantSparsity", "config": {"target_sparsity": 0.5, **config}}


def gradual(**changes):
    fields = {"start_step": 100, "end_step": 200, "initial_sparsity": 0.1, "final_sparsity": 0.5, "frequency": 10}
    return {"type": "gradual", **fields, **changes}


CUBIC = {"type": "cubic", "start_step": 0, "end_step": 100, "final_sparsity": 0.5}
TUNED = wb.Cubic(100, 600, 0.9, frequency=50)
KERAS_RATE = {"class_name": "PolynomialDecay", "config": {"initial_learning_rate": 0.1, "decay_steps": 9}}


def keras_model(*schedules):
    layers = [{"class_name": "PruneLowMagnitude", "config": {"pruning_schedule": entry}} for entry in schedules]
    return {"class_name": "Sequential", "config": {"layers": layers}, "optimizer": {"learning_rate": KERAS_RATE}}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (polynomial_decay(), TUNED),
        (polynomial_decay(begin_step=0), TUNED.replace(start_step=0)),
        (polynomial_decay(end_step=np.int32(600), begin_step=100.0), TUNED),
        (polynomial_decay(power=1, initial_sparsity=0.5), wb.Linear(100, 600, 0.9, initial_sparsity=0.5, frequency=50)),
        (polynomial_decay(power=2.5), wb.Polynomial(100, 600, 0.9, power=2.5, frequency=50)),
        (polynomial_decay() | {"module": "tfmot", "registered_name": None}, TUNED),
        (keras_model(polynomial_decay(), polynomial_decay()), TUNED),
        (constant_sparsity(begin_step=7, end_step=7), wb.OneShot(7, 0.5)),
        (CUBIC, wb.Cubic(0, 100, 0.5)),
        (json.dumps(CUBIC), wb.Cubic(0, 100, 0.5)),
        (gradual(), wb.Linear(100, 200, 0.5, initial_sparsity=0.1, frequency=10)),
        (gradual(frequency=0, initial_sparsity=0.5), wb.OneShot(100, 0.5)),
        ({"target_sparsity": 0.7, "schedule": {"type": "one_shot", "step": 9}}, wb.OneShot(9, 0.7)),
        (
            {"pruning": {"target_sparsity": 0.5, "pattern": {"type": "nm", "n": 2, "m": 4}, "schedule": CUBIC}},
            wb.Cubic(0, 100, 0.5),
        ),
    ],
)
def test_reads_without_a_warning_where_the_tools_agree(config, expected):
    assert schedule_from_config(config) == expected


def test_tfmot_defaults_are_power_3_and_frequency_100():
    config = polynomial_decay()
    del config["config"]["power"], config["config"]["frequency"]
    assert schedule_from_config(config) == wb.Cubic(100, 600, 0.9, frequency=100)


@pytest.mark.parametrize(
    ("config", "expected", "message"),
    [
        (
            polynomial_decay(begin_step=0, end_step=250, frequency=100),
            wb.Cubic(0, 250, 0.9, frequency=100),
            "last cut at step 200 and ends at sparsity 0.8928, 0.0072 short.*cut at step 250",
        ),
        (
            polynomial_decay(begin_step=0, initial_sparsity=0.5),
            wb.Cubic(0, 600, 0.9, initial_sparsity=0.5, frequency=50),
            "dense until step 50; here step 0 cuts to sparsity 0.5",
        ),
        (
            polynomial_decay(begin_step=0, end_step=40),
            wb.Cubic(0, 40, 0.9, frequency=50),
            "ends at sparsity 0; here the schedule reaches 0.9",
        ),
        (constant_sparsity(begin_step=5), wb.OneShot(5, 0.5), "again every 100 steps until the end of training"),
        (constant_sparsity(begin_step=0, end_step=150), wb.OneShot(0, 0.5), "dense until step 100"),
        (constant_sparsity(begin_step=0, end_step=0), wb.OneShot(0, 0.5), "ends at sparsity 0;"),
        (
            gradual(frequency=30),
            wb.Linear(100, 200, 0.5, initial_sparsity=0.1, frequency=30),
            "entrenar makes its last cut at step 190 and ends at sparsity 0.4600",
        ),
        (gradual(frequency=0), wb.OneShot(100, 0.5), r"once, at step 100, and ends at initial_sparsity \(0.1\)"),
        ({"target_sparsity": 0.8, "schedule": CUBIC}, wb.Cubic(0, 100, 0.5), r"target_sparsity \(0.8\) is not"),
    ],
)
def test_warns_with_the_difference(config, expected, message):
    with pytest.warns(UserWarning, match=message) as caught:
        assert schedule_from_config(config) == expected
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({}, ValueError, "holds no pruning schedule"),
        ({"type": "Cubic "}, ValueError, "its type is 'Cubic '.*cubic, gradual, one_shot"),
        (KERAS_RATE, ValueError, "holds no pruning schedule"),
        ({"target_sparsity": 0.5, "schedule": {"type": "cosine"}}, ValueError, "'cosine' is not a known schedule"),
        (keras_model(polynomial_decay(), {"class_name": "Mine"}), ValueError, "'Mine' is not a known schedule"),
        (keras_model(polynomial_decay(), polynomial_decay(power=1)), ValueError, "2 different schedules"),
        (polynomial_decay(frequncy=5), ValueError, "no field 'frequncy'"),
        ({"class_name": "PolynomialDecay"}, ValueError, "needs an object with the fields"),
        ({"type": "cubic", "start_step": 0}, ValueError, "needs end_step and final_sparsity"),
        ({"type": "one_shot", "step": 3}, ValueError, "target_sparsity"),
        (polynomial_decay(final_sparsity=90), ValueError, r"final_sparsity \(90\) must be between.*0.9"),
        (polynomial_decay(end_step=100), ValueError, r"end_step \(100\) must be greater than start_step \(100\)"),
        (polynomial_decay(frequency=0), ValueError, r"frequency \(0\) must be at least 1"),
        (polynomial_decay(begin_step=1.5), TypeError, r"begin_step \(1.5\) must be an integer"),
        (polynomial_decay(final_sparsity="0,9"), TypeError, "final_sparsity .* must be a number"),
        (constant_sparsity(begin_step=9, end_step=3), ValueError, r"end_step \(3\) must be -1 or at least"),
        (7, TypeError, "config must be a dict or the path"),
    ],
)
def test_bad_configs_name_the_cause(config, error, message):
    with pytest.raises(error, match=message):
        schedule_from_config(config)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_reads_a_file_in_any_usual_encoding(tmp_path, encoding):
    path = tmp_path / "schedule.json"
    text = json.dumps({"title": "Réseau élagué", "schedule": CUBIC}, indent=2, ensure_ascii=False)
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert schedule_from_config(path) == schedule_from_config(str(path)) == wb.Cubic(0, 100, 0.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON.*line 1"),
        ('{\n"type": "cubic",\n}', "not valid JSON.*line [23]"),
        ('{"step": 1, "step": 2}', "'step' is given twice, as 1 and 2"),
        ("[" * 200_000, "nested too deeply"),
        (" " * (16 * 2**20 + 1), "larger than 16 MiB"),
    ],
    ids=["empty", "trailing comma", "repeated key", "deep", "huge"],
)
def test_bad_files_are_named(tmp_path, text, message):
    path = tmp_path / "broken.json"
    path.write_text(text)
    with pytest.raises(ValueError, match=f"broken.json.*{message}"):
        schedule_from_config(path)


ENTRENAR_YAML = """\
# Réseau élagué
defaults: &window {start_step: 0, end_step: 50}
pruning:
  target_sparsity: 0.5
  schedule:
    <<: *window
    type: cubic
    end_step: 100
    final_sparsity: 5e-1
"""


@pytest.mark.parametrize("name", ["train.yaml", "train.YML", "train.conf"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_reads_yaml_from_a_file_or_as_text(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(ENTRENAR_YAML.replace("\n", "\r\n").encode(encoding))
    assert schedule_from_config(tmp_path / name) == schedule_from_config(ENTRENAR_YAML) == wb.Cubic(0, 100, 0.5)


def test_finds_the_schedule_among_several_yaml_documents():
    assert schedule_from_config(f"name: run\n---\n{ENTRENAR_YAML}") == wb.Cubic(0, 100, 0.5)


DOUBLINGS = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\n b: 2\n", "(?s)not valid YAML.*line 2"),
        ("a: !!python/object/apply:os.getcwd []\n", "(?s)not valid YAML.*python/object"),
        ("step: 1\nstep: 2\n", "'step' is given twice, as '1' and '2'"),
        ("a: " + "[" * 2000, "nested too deeply"),
        (DOUBLINGS, "over 100,000 values"),
        ("a: &a [*a]\n", "alias stands inside"),
        ("#" * (16 * 2**20 + 1), "larger than 16 MiB"),
    ],
    ids=["indent", "code", "repeated key", "deep", "aliases of aliases", "circle", "huge"],
)
def test_bad_yaml_is_named(tmp_path, text, message):
    (tmp_path / "broken.yaml").write_text(text)
    with pytest.raises(ValueError, match=message) as caught:
        schedule_from_config(tmp_path / "broken.yaml")
    assert "broken.yaml" in str(caught.value)


@pytest.mark.parametrize("schedule", [TUNED, wb.OneShot(40, 0.75)], ids=repr)
def test_reads_a_schedule_as_keras_serialises_it(schedule):
    inner = schedule_to_tfmot(schedule)
    outer = {"module": "pruning_schedule", "class_name": inner["class_name"], "config": inner, "registered_name": None}
    assert schedule_from_config(outer) == schedule_from_config({"config": {"pruning_schedule": outer}}) == schedule


def test_writes_the_fields_of_tfmot():
    assert json.loads(json.dumps(schedule_to_tfmot(TUNED))) == polynomial_decay()


@pytest.mark.parametrize(
    "schedule",
    [TUNED, wb.Linear(5, 25, 0.5, initial_sparsity=0.2), wb.Polynomial(0, 9, 0.8, power=2), wb.OneShot(40, 0.75)],
)
def test_round_trip(schedule):
    assert schedule_from_config(schedule_to_tfmot(schedule)) == schedule


def test_a_cut_at_step_0_is_written_where_tfmot_will_make_it():
    with pytest.warns(UserWarning, match="written at step 1"):
        assert schedule_to_tfmot(wb.Piecewise({0: 0.5})) == constant_sparsity(begin_step=1, end_step=1, frequency=1)


@pytest.mark.parametrize(
    ("schedule", "error", "message"),
    [
        (wb.Iterative(0, 10, 0.5, rounds=3), ValueError, "no schedule like Iterative"),
        (wb.Piecewise({1: 0.1, 2: 0.2}), ValueError, "no schedule like Piecewise"),
        (wb.Cubic(0, 10, 1.0), ValueError, "less than 1"),
        (wb.Pruning(TUNED), TypeError, "must be a Schedule"),
    ],
)
def test_refuses_what_tfmot_cannot_express(schedule, error, message):
    with pytest.raises(error, match=message):
        schedule_to_tfmot(schedule)


def cuts_in_tfmot(initial_sparsity, final_sparsity, power, begin_step, end_step, frequency):
    steps = [step for step in range(begin_step, end_step + 1, frequency) if step >= 1]
    remaining = {step: (end_step - step) / (end_step - begin_step) for step in steps}
    return {step: final_sparsity - (final_sparsity - initial_sparsity) * remaining[step] ** power for step in steps}


def test_warns_exactly_when_tfmot_would_cut_differently():
    rng = np.random.default_rng(0)
    outcomes = set()
    for _ in range(300):
        start, length, frequency, power = rng.integers((0, 1, 1, 1), (3, 13, 7, 5))
        options = {"initial_sparsity": rng.choice([0, 0.3]), "frequency": frequency, "power": power}
        schedule = wb.Polynomial(start, start + length, 0.9, **options)
        with warnings.catch_warnings(record=True, action="always") as caught:
            theirs = cuts_in_tfmot(**schedule_to_tfmot(schedule)["config"])
        ours = {step: schedule.sparsity_at_step(step) for step in range(20) if schedule.should_prune_at_step(step)}
        ours, theirs = ({step: value for step, value in cuts.items() if value > 1e-12} for cuts in (ours, theirs))
        assert bool(caught) == (ours != pytest.approx(theirs)), schedule
        outcomes.add(bool(caught))
    assert outcomes == {True, False}
