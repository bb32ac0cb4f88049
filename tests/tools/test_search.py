"""Studies that choose their learning rates, have tasks of their own, or start from a trained model."""

import math
import re
import shlex
from pathlib import Path

import pytest
from helpers import labelled, load, log_of, only, read_json, refused, run, table, words
from matplotlib.figure import Figure

import finetune
import train
from extras.finetuning import lr_search
from support.cli import UserError
from support.results import read_merged
from tools import compare
from tools.compare import figures, study, verdict

TRAIN = "--seq-len 32 --batch-size 8 --precision fp32"


@pytest.fixture
def conduct(corpus, glue, in_process):
    def conduct(out, *flags, more=(), train=TRAIN):
        grid = words("--objectives shuffle --days 1 --seeds 1 --data", corpus, "--task-data", glue, "--out", out)
        compare.main([*grid, "--train-args", train, "--finetune-args", "--epochs 1", *words(*flags), *more])
        return Path(out, "report.md").read_text()

    return conduct


def lines_under(heading, report):
    section = report.partition(f"## {heading}")[2].partition("\n## ")[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line[:1] == "|"][2:]


class Killed(BaseException):
    pass


def test_a_tuned_study_has_a_row_an_arm_and_ends_alike_if_it_is_killed_twice(conduct, monkeypatch):
    flags = "--sizes L1-H16-A2 --steps 12 --lrs 1e-6 1e-2 --tune 0.5 --pretrain-seeds 3 4 --tasks stsb"
    flags += " --finetune-lrs 1e-9 1e-2"
    report = conduct("whole", flags)
    trials = {load(path)["settings"]["lr"]: path.parent for path in Path("whole/search/runs").glob("*/day1.pt")}
    losses = {rate: log_of(folder)[-1]["val_loss"] for rate, folder in trials.items()}
    assert losses[1e-2] < losses[1e-6] and all("seed3" in folder.name for folder in trials.values())
    runs = [load(path) for path in Path("whole/runs").glob("*/day1.pt")]
    assert [(one["settings"]["lr"], one["step"]) for one in runs] == [(1e-2, 12)] * 2
    assert list(table("whole")) == ["shuffle", "no pretraining"] and "not compared" not in report

    pretraining, *tunings = lines_under("Searches", report)
    tried = f"1e-06: {losses[1e-6]:.4g}, 0.01: {losses[1e-2]:.4g}"
    assert pretraining[1:] == ["shuffle", "pretraining", "0.01 (at the edge)", tried, "12"]
    assert "widen the grid" in report
    assert [line[1:3] for line in tunings] == [["shuffle", "stsb"]] * 2 + [["no pretraining", "stsb"]]
    for results in Path("whole/runs").glob("*/day1-results"):
        slices = {job["settings"]["lr"]: job for job in read_merged(results / "search")}
        assert len(slices) == 2 and all(job["train_rows"] + job["dev_rows"] == 20 for job in slices.values())
        best = max(sorted(slices), key=lambda rate: slices[rate]["mean"])
        assert read_json(results / "results.json")["tasks"]["stsb"]["settings"]["lr"] == best
        assert f"{best:g}" in lines_under("Peak learning rates", report)[0][3] and "not tuned" not in report

    for module, call in [(train, 9), (finetune, 2)]:  # inside the second trial of each search
        calls, step = [], module.train_step

        def killing(*arguments, calls=calls, step=step, call=call):
            calls.append(None)
            if len(calls) == call:
                raise Killed
            return step(*arguments)

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(module, "train_step", killing)
            conduct("broken", flags)
    untimed = re.compile(r"[\d.]+s \| steps|\b(whole|broken)/\S+")
    assert untimed.sub("", conduct("broken", flags)) == untimed.sub("", report)


def test_a_rate_that_diverges_loses_the_search_and_does_not_stop_it(corpus, glue, warm_processes, monkeypatch):
    monkeypatch.setattr(figures, "draw", lambda *arguments: {})
    flags = "--out study --objectives shuffle --sizes L1-H16-A2 --steps 8 --tune 0.5 --lrs 1e-3 1e30 --pretrain-jobs 2"
    flags += " --tasks stsb --seeds 1 --finetune-lrs 1e-3 1e30 --jobs 2 --finetune-args=--epochs=3"
    compare.main([*words(flags, "--data", corpus, "--task-data", glue), "--train-args", TRAIN])
    searches = lines_under("Searches", Path("study/report.md").read_text())
    assert [line[2] for line in searches] == ["pretraining", "stsb", "stsb"]
    assert all(line[3].startswith("0.001") and line[4].endswith("1e+30: diverged") for line in searches)
    assert load(only("study/runs/*/day5.pt"))["settings"]["lr"] == 1e-3


def test_of_rates_that_tie_the_middle_one_is_chosen():
    assert lr_search.best_lr({1e-2: 0.0, 1e-4: 0.0, 1e-3: 0.0, 1.0: -math.inf}, "mlm") == 1e-3
    with pytest.raises(UserError, match="mlm diverged at every rate"):
        lr_search.best_lr({1.0: -math.inf, 2.0: -math.inf}, "mlm")


@pytest.mark.parametrize(
    ("scores", "is_noted"), [((1, 2, 3), True), ((3, 2, -math.inf), True), ((1, 3, 2), False), ((0, 0), False)]
)
def test_a_best_lr_at_the_edge_is_noted_as_it_is_chosen(capsys, scores, is_noted):
    chosen = lr_search.best_lr(dict(zip([1e-4, 1e-3, 1e-2], scores, strict=False)), "mlm")
    assert (f"mlm is best at {chosen:g}, the edge" in capsys.readouterr().err) == is_noted


def test_a_wider_grid_replaces_the_row_of_the_narrower_one_and_keeps_its_trials(conduct):
    flags = "--sizes L1-H16-A2 --steps 12 --tune 0.5 --tasks cola --lrs 1e-9 1e-6"
    conduct("study", flags)
    written = {path: path.stat().st_mtime_ns for path in Path("study/search/runs").glob("*/day1.pt")}
    report = conduct("study", flags, "1e-2")
    assert len(written) == 2 and all(path.stat().st_mtime_ns == time for path, time in written.items())
    assert (
        list(table("study")) == ["shuffle", "no pretraining"] and "a later search chose another learning rate" in report
    )
    assert lines_under("Searches", report)[0][3] == "0.01 (at the edge)"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tune 0.1 --lrs 1e-3", "two or more"),
        ("--finetune-lrs 1e-3 1e-4 --finetune-args=--lr=1", "may not hold --lr"),
        (
            "--finetune-lrs 1e-3 1e-4 --task-args pets --task-data pets/train.csv --finetune-args=--folds=5",
            "none to choose",
        ),
        ("--task-args ../up", "a name"),
        ("--task-args pos", "the name of a probe"),
        ("--task-args cola cola", "twice"),
    ],
)
def test_mistakes_show_before_any_work(corpus, pets, flags, message):
    assert message in refused(compare.main, "--out study --data", corpus, flags) and not Path("study").exists()


def test_each_task_may_have_flags_and_a_column_of_its_own(conduct, pets):
    Path("sizes.tsv").write_text(labelled(*range(40)))
    tasks = ["--task-args", "pets --data pets", "size --data sizes.tsv --kind score", "cola --epochs 2"]
    report = conduct("study", "--sizes L1-H16-A2 --steps 2", more=tasks)
    row = table("study")["shuffle"]
    assert [name for name in row if f"{name} std" in row] == ["CoLA", "pets", "size"] and "other data" not in report
    for name, metric in {"pets": "accuracy", "size": "spearman"}.items():
        job = read_json(only(f"study/runs/*/day1-results/task-{name}/results.json"))["tasks"]["custom"]
        assert (job["metric"], job["settings"]["epochs"], job["mean"]) == (metric, 1, float(row[name]))
        assert f"- **{name} (" in report
    assert read_json(only("study/runs/*/day1-results/cola/*/job.json"))["settings"]["epochs"] == 2
    run(compare.main, "--report-only --out study")
    assert Path("study/report.md").read_text() == report


@pytest.mark.parametrize(("objective", "recipe"), [("mlm", "paper"), ("mlm+repeated", "fast")])
def test_a_pretraining_that_changes_nothing_gains_nothing_over_its_start(conduct, checkpoints, objective, recipe):
    start = checkpoints["mlm"]
    flags = f"{TRAIN} --init {shlex.quote(str(start))} --lr 1e-12 --recipe {recipe}"
    report = conduct("study", "--steps 2 --tasks stsb --seeds 1 2 --objectives", objective, train=flags)
    assert lines_under("Gain from pretraining", report) == [["L2-H32-A2", objective, "+0.0 ~"]]
    assert list(table("study")) == [objective, str(start)]
    assert "only arm" not in report and "not compared" not in report


def test_a_continued_study_is_still_set_against_the_model_that_it_started_from(conduct, checkpoints):
    start = checkpoints["mlm"]
    flags = "--steps 2 --tasks stsb --seeds 1 2 --objectives mlm"
    conduct("first", flags, train=f"{TRAIN} --init {shlex.quote(str(start))} --lr 1e-12")
    report = conduct("second", flags, "--continue-from first", train="--lr 1e-12")
    assert lines_under("Gain from pretraining", report) == [["L2-H32-A2", "mlm", "+0.0 ~"]]
    assert list(table("second")) == ["mlm", str(start)]


def test_unequal_work_in_equal_time_is_reported_with_one_day(conduct):
    conduct("study", "--sizes L1-H16-A2 --day-length 0.00001s --pretrain-seeds 1 2 --tasks cola")
    found = study.read(sorted(Path("study/runs").iterdir()))
    assert "equal time" not in " ".join(verdict.cautions_on_runs(found)).lower()
    marks = [(1, 100, 1), (2, 200, 2), (3, 300, 4)]
    found.arms[0].runs[0].log = [dict(zip(["step", "tokens", "seconds"], mark, strict=True)) for mark in marks]
    said = " ".join(verdict.cautions_on_runs(found))
    assert "`shuffle` took from 1 to 3 steps" in said and "went 2.0 times as fast" in said
    found.arms[0].runs[0].settings |= {"short_steps": 3}  # which are quicker on any machine
    assert "times as fast" not in " ".join(verdict.cautions_on_runs(found))
    for one in found.arms[0].runs:  # under a budget of steps, the speed does not matter
        one.settings |= {"day_length": None}
    assert "equal time" not in " ".join(verdict.cautions_on_runs(found)).lower()


def test_a_dry_run_lists_the_trials_and_once_they_have_ended_the_rest(corpus, glue, capsys):
    flags = "--out study --objectives shuffle --sizes L1-H16-A2 --steps 4 --tune 0.5 --lrs 1e-9 1e-2 --dry-run"
    flags = [
        *words(flags, "--tasks rte --finetune-lrs 1e-3 1e-2 --data", corpus, "--task-data", glue),
        "--train-args",
        TRAIN,
    ]
    compare.main(flags)
    trials = [shlex.split(line)[2:] for line in capsys.readouterr().out.splitlines() if "train.py" in line]
    assert len(trials) == 2
    for trial in trials:
        train.main(trial)
    compare.main(flags)
    printed = capsys.readouterr().out
    assert len(re.findall(r"train\.py .*--lr 0.01", printed)) == printed.count("train.py") == 1
    assert len(re.findall(r"finetune\.py .*--lr 0.001 0.01", printed)) == 2


def test_a_short_run_has_a_curve_and_a_sum_has_its_parts(conduct):
    conduct("study", "--sizes L1-H16-A2 --steps 12 --objectives mlm+repeated --tasks cola")
    arm, _ = study.read(sorted(Path("study/runs").iterdir())).arms
    panel = Figure().subplots()
    figures.draw_losses(panel, arm, figures.look(0), "")
    drawn = {line.get_label(): line for line in panel.lines}
    assert list(panel.lines[0].get_xdata()) == [1, 2, 5, 10, 12]
    assert drawn["mlm"].get_ydata() + drawn["repeated"].get_ydata() == pytest.approx(panel.lines[0].get_ydata())
