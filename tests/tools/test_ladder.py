"""Studies with several budgets."""

import csv
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import assert_same_weights, load, only, words
from matplotlib.figure import Figure

import train
from tools import compare
from tools.compare import evidence, figures, ladder, study

pytestmark = pytest.mark.usefixtures("in_process")
DRAW = figures.draw


@pytest.fixture
def conduct(corpus, glue):
    def conduct(out, *flags):
        grid = words("--sizes L1-H16-A2 --days 1 --tasks stsb --seeds 1 --data", corpus, "--task-data", glue)
        passed = ["--train-args", "--seq-len 32 --batch-size 8 --dropout 0", "--finetune-args", "--epochs 1"]
        compare.main([*grid, *passed, *words("--out", out, *flags)])
        return Path(out, "report.md").read_text()

    return conduct


def lines_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def written(folder):
    paths = [*Path(folder).rglob("*.pt"), *Path(folder).rglob("result.json")]
    return {path: path.stat().st_mtime_ns for path in paths}


def test_each_budget_is_a_whole_run_with_a_verdict_and_leads_of_its_own(conduct, monkeypatch):
    monkeypatch.setattr(figures, "draw", DRAW)
    text = conduct("study", "--steps 6 2 --pretrain-seeds 1 2")
    assert re.findall(r"(?m)^- \*\*STS-B \(.*\), (\d+) steps:", text) == ["6", "2"] and "The order " in text
    runs = [load(path) for path in Path("study/runs").glob("*/day1.pt")]
    assert sorted((run["step"], run["settings"]["steps"]) for run in runs) == [(2, 2)] * 4 + [(6, 6)] * 4
    assert [lead["Terms"] for lead in lines_of("study/leads.csv")] == ["2 steps"] * 3 + ["6 steps"] * 3
    assert {path.stem for path in Path("study").glob("*.png")} == {"scaling-stsb", "seeds", "loss-L1-H16-A2"}

    seeds = lines_of("study/seeds.csv")
    points = lines_of("study/scaling.csv")
    assert len(points) == 4
    for point in points:
        key = (point["Pretraining"], point["Budget"])
        scores = [float(line["Best"]) for line in seeds if (line["Pretraining"], line["Terms"]) == key]
        assert len(scores) == 2 and float(point["Mean"]) == pytest.approx(sum(scores) / 2, abs=0.006)
        assert float(point["Low"]) < float(point["Mean"]) < float(point["High"]) and float(point["Seconds"]) > 0
    # 6 for each weight and token, less the last layer's work on unscored tokens, plus attention and MLM's head.
    for point in points:
        assert 0.5 < float(point["FLOPs"]) / float(point["Tokens"]) / (6 * 12 * 16**2) < 2

    found = study.read(sorted(Path("study/runs").iterdir()))
    figure = figures.scaling(found, ladder.Ladder(found), found.columns["STS-B"])
    assert [panel.get_xscale() for panel in figure.axes] == ["log"] * 3
    drawn = {line.get_label(): line for line in figure.axes[1].lines}
    assert list(drawn["mlm"].get_xdata().round()) == [float(point["Tokens"]) for point in points[:2]]
    assert len(set(drawn["no pretraining"].get_ydata())) == 1 and len(figure.axes[1].patches) == 1  # its band
    assert figure.axes[0].get_ylabel() == "dev Spearman correlation"
    ours, other = drawn["mlm"], drawn["shuffle_random"]
    assert ours.get_marker() != other.get_marker()
    for later, is_shifted in [(10, True), (12, False)]:  # a cost that differs is drawn where it is
        panel = Figure().subplots()
        figures.draw_curves(panel, found, {found.arms[0]: [(10, 1, 0)], found.arms[2]: [(later, 1, 0)]})
        first, second = (line.get_transform().transform((10, 1))[0] for line in panel.lines[::2])
        assert (second > first) == is_shifted

    header, _, _, *body = Path("study/scores.tex").read_text().splitlines()[5:10]
    assert header == r"Pretraining & 2 steps & 6 steps & Seeds \\"
    for line, own in zip(body, (points[:2], points[2:]), strict=True):
        means = [float(re.search(r"-?[\d.]+", cell)[0]) for cell in line.split("&")[1:3]]
        assert means == pytest.approx([float(point["Mean"]) for point in own], abs=0.06)


class Killed(BaseException):
    pass


def test_an_interrupted_ladder_equals_an_unbroken_one(conduct, monkeypatch):
    whole = conduct("whole", "--steps 2 6")
    step, taken = train.train_step, []

    def dying(*arguments):
        taken.append(None)
        if len(taken) in (4, 9):  # inside a run of each budget
            raise Killed
        return step(*arguments)

    monkeypatch.setattr(train, "train_step", dying)
    for _ in range(2):
        with pytest.raises(Killed):
            conduct("broken", "--steps 2 6")
    untimed = re.compile(r"[\d.]+s \| steps|\b(whole|broken)/\S+")
    assert untimed.sub("", conduct("broken", "--steps 2 6")) == untimed.sub("", whole)
    for path in Path("whole").rglob("day1.pt"):
        assert_same_weights(path, Path("broken", *path.parts[1:]))


def test_adding_a_budget_trains_and_scores_only_that_budget(conduct):
    conduct("study", "--objectives mlm --steps 4")
    for flags, steps in [("--steps 2 4", 2), ("--steps 6", 6)]:
        before = written("study")
        text = conduct("study", "--objectives mlm", flags)
        after = written("study")
        (folder,) = {Path(*path.parts[:3]) for path in after.keys() - before.keys()}
        assert before.items() <= after.items() and load(folder / "day1.pt")["step"] == steps
    assert text.count("## Scores") == 3 and only("study/runs/*/*scratch*")


def curve(name, *points, margin=1):
    """From pairs of steps and a score."""

    def lead(arm, other, column):
        return evidence.Lead(arm.score - other.score, margin) if arm.steps == other.steps else None

    found = []
    for steps, score in points:
        arm = SimpleNamespace(name=name, steps=steps, score=score, runs=[SimpleNamespace(ended_by="steps")])
        found.append(ladder.Point(arm, SimpleNamespace(title=f"{steps} steps", lead=lead), {"Steps": steps}, score, 0))
    return found


@pytest.mark.parametrize("ratio", [1.2, 2, 3.3, 9, 30, 150, 1000, 10_000])
def test_an_axis_of_costs_has_two_to_five_labels(ratio):
    _, grid = figures.panels(3, most_across=3)
    for panel, low in zip(grid.flat, [8, 1.1e5, 3.4e11], strict=True):
        panel.semilogx([low, low * ratio], [1, 2])
        figures.label_costs(panel)
        left, right = panel.get_xlim()
        assert 2 <= sum(left <= tick <= right for tick in panel.get_xticks()) <= 5


def test_the_budget_that_one_arm_needs_to_match_another():
    fast, slow = curve("a", (100, 50), (1000, 60), (10000, 70)), curve("b", (100, 45), (1000, 55), (10000, 60))
    assert ladder.matching(fast, slow, ()) == (
        "To score 50.0, `b` needs 3.2 times the steps of `a`, and to score 60.0, 10 times."
    )
    assert ladder.matching(fast, curve("e", (100, 45), (1000, 55)), ()).endswith("3.2 times the steps of `a`.")
    assert not ladder.matching(fast, curve("c", (100, 30), (1000, 40)), ())
    assert not ladder.matching(fast, curve("c", (100, 60), (1000, 55)), ())
    assert "no budget tells the two apart" in ladder.matching(fast, curve("d", (100, 49.5), (1000, 59.5)), ())


def test_whether_the_order_changes():
    late, early = curve("a", (1, 50), (2, 70)), curve("b", (1, 55), (2, 60))
    assert ladder.order([late, early], ()) == (
        "The order changes: `a` is behind `b` at 1 steps, and ahead at 2 steps (a significant reversal)."
    )
    assert "may be luck" in ladder.order([late, curve("c", (1, 50.5), (2, 60))], ())
    assert ladder.order([late, curve("d", (1, 40), (2, 60))], ()) == "The order is the same at every budget."
