"""What a report says: the set that it scores, nothing that does not apply, and the commands that ship the best."""

import csv
import json
import random
import re
import shlex
import statistics
from pathlib import Path

import numpy as np
import pytest
from helpers import only, read_json, table, words
from transformers import pipeline

import finetune
from tools import compare, export
from tools.compare import evidence, figures, study
from tools.compare.ladder import Ladder

pytestmark = pytest.mark.usefixtures("in_process")
ARMS = {"mlm": "mlm*/day1-results", "shuffle": "shuffle*/day1-results", "no pretraining": "*/day1-scratch-results"}


@pytest.fixture
def conduct(corpus, monkeypatch):
    """A study on a task that is easy to learn. A third of its test labels are wrong, so test and dev scores differ."""
    rng = random.Random(0)
    Path("my task").mkdir()
    for split, count in {"train": 96, "dev": 40, "test": 60}.items():
        pets = [rng.choice(["cat", "dog"]) for _ in range(count)]
        labels = ["cat" if split == "test" and number % 3 == 0 else pet for number, pet in enumerate(pets)]
        rows = [f"{pet} {pet} {pet} {rng.random():.5f},{label}\n" for pet, label in zip(pets, labels, strict=True)]
        Path(f"my task/{split}.csv").write_text("story,pet\n" + "".join(rows))
    monkeypatch.setattr(figures, "draw", lambda *arguments: {})

    def conduct(*flags, own="--lr 1e-2"):
        grid = words("--objectives mlm shuffle --sizes L1-H16-A2 --days 1 --steps 2 --seeds 1 --out study", *flags)
        task = f"mine --data 'my task' --text-column story --label-column pet --epochs 6 --batch-size 8 {own}"
        compare.main([*grid, "--data", str(corpus), "--train-args", "--seq-len 32 --batch-size 8", "--task-args", task])
        return Path("study/report.md").read_text()

    return conduct


def lines_of(name):
    return list(csv.DictReader(Path("study", name).read_text().splitlines()))


def read_study():
    return study.read(sorted(Path("study/runs").iterdir()))


def test_a_labelled_test_set_gives_the_tables_the_intervals_and_the_verdict(conduct):
    text = conduct("--pretrain-seeds 1 2")
    rows = table("study")
    for name, folder in ARMS.items():
        seeds = [read_json(path) for path in Path("study/runs").glob(f"{folder}/task-mine/custom/*/*/result.json")]
        mean = statistics.fmean(seed["scores"]["test_accuracy"] for seed in seeds)
        assert mean < statistics.fmean(seed["best"] for seed in seeds) - 5
        assert (float(rows[name]["mine"]), rows[name]["mine set"]) == (pytest.approx(mean), "test")
        assert re.search(rf"`{name}` (scores highest with |is best with )?{mean:.1f}", text.splitlines()[2])
    assert text.startswith("# Results\n\n- **mine (test accuracy):**") and "| mine (test) |" in text
    assert "mine (test)" in Path("study/scores.tex").read_text()
    assert {line["Set"] for line in lines_of("leads.csv")} == {"test"}
    assert all(float(line["Test"]) < float(line["Best"]) for line in lines_of("seeds.csv"))

    row = read_study().arms[0].rows[0]
    lines = [json.loads(line) for line in (row.job.path / "seed1/test.jsonl").read_text().splitlines()]
    hits = np.array([line["label"] == line["prediction"] for line in lines])
    assert row.swings == pytest.approx(evidence.swings_of(lambda kept: 100 * hits[kept].mean(), range(60)))
    majority = 100 * statistics.fmean(line["label"] == "cat" for line in lines)
    assert f"| trivial: the majority class | {majority:.1f} |" in text


def test_scores_on_two_test_sets_share_no_column(conduct):
    conduct("--objectives mlm")
    with open("my task/test.csv", "a") as file:
        file.write("one more cat,cat\n")
    assert "they differ in test set" in conduct("--objectives shuffle")


@pytest.mark.parametrize(
    ("flags", "own"), [("--pretrain-seeds 1 2", "--lr 1e-2"), ("--finetune-lrs 1e-2 1e-6", "--precision bf16")]
)
def test_the_reports_last_commands_give_the_best_model_in_transformers(conduct, flags, own):
    text = conduct(flags, own=own)
    fine_tuning, exporting = map(shlex.split, text.removesuffix("\n```\n").rpartition("```\n")[2].splitlines())
    assert Path(fine_tuning[1]).samefile(finetune.__file__) and exporting[:3] == ["python", "-m", "tools.export"]
    finetune.main(fine_tuning[2:])
    export.main(exporting[3:])
    answers = pipeline("text-classification", "study/best/mine/model")(["cat cat cat 0.5", "dog dog dog 0.5"])
    assert [answer["label"] for answer in answers] == ["cat", "dog"]

    best = re.search(r"\*\* `(.*?)`", text)[1]
    scores = [
        (float(line["Best"]), float(line["Test"])) for line in lines_of("seeds.csv") if line["Pretraining"] == best
    ]
    shipped = read_json(only("study/best/mine/fine-tuning/*/*/seed*/result.json"))
    assert (shipped["best"], shipped["scores"]["test_accuracy"]) in scores and shipped["best"] == max(scores)[0]

    for path in Path("study/runs").rglob("*.pt"):
        path.unlink()
    assert conduct("--report-only").endswith("are gone.\n")


def test_a_probed_study_ends_with_its_encoder_and_explains_only_what_it_shows(corpus, bank, monkeypatch):
    monkeypatch.setattr(figures, "draw", lambda *arguments: {})
    flags = words("--objectives mlm --sizes L1-H16-A2 --days 1 --steps 2 --out study --data", corpus, "--probe", bank)
    compare.main([*flags, "--train-args", "--seq-len 32 --batch-size 8"])
    text = Path("study/report.md").read_text()
    assert "fine-tun" not in text and "test" not in text.replace("pytest", "") and "--lr" not in text
    assert "finetune.py" not in text.partition("## Ship the best")[2] and "## Ship the best" in text


def test_an_older_job_is_said_to_differ_in_its_code_and_to_have_no_flag_that_nobody_typed(conduct):
    conduct(own="")
    path = only("study/runs/mlm*/day1-results/task-mine/results.json")
    merged = read_json(path)
    del merged["tasks"]["custom"]["typed"], merged["tasks"]["custom"]["other_flags"]
    merged["tasks"]["custom"]["code"] = {"version": "1"}
    path.write_text(json.dumps(merged))
    text = conduct("--report-only")
    assert "they differ in the version of the code." in text and "--lr" not in text


def test_no_picture_is_a_single_dot_and_an_axis_names_the_metric(conduct):
    conduct("--objectives mlm")
    found = read_study()
    assert figures.pictures_of(found, Ladder(found)).keys() == {"seeds", "loss-L1-H16-A2"}
    conduct()
    found = read_study()
    (panel,) = figures.pictures_of(found, Ladder(found))["scores-mine"][0].axes
    assert panel.get_xlabel() == "test accuracy"
    assert [label.get_text() for label in panel.get_yticklabels()] == ["mlm", "shuffle"]
    assert len({bars.lines[0].get_marker() for bars in panel.containers}) == 2
