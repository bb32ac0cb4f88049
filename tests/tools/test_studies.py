"""A study over time: probed, edited, renamed, added to, cleaned up and continued."""

import csv
import os
import shutil
from pathlib import Path

import pytest
from helpers import load, only, read_json, refused, table, words

from support import checkpoint, identity
from support.cli import UserError
from tools import compare, probe
from tools.compare import figures, rows

pytestmark = pytest.mark.usefixtures("in_process")
DRAW = figures.draw
MINE = """
from plainbert.objectives import Objective, random
MINE = Objective(random, ("original", "random"), lr_base=5e-5, lr=5e-5)
"""


@pytest.fixture
def conduct(corpus, glue, monkeypatch):
    """A study's report. Figures take longer than all the rest, so they are drawn only on request."""

    def conduct(*flags, also=(), with_figures=False):
        monkeypatch.setattr(figures, "draw", DRAW if with_figures else lambda *arguments: {})
        grid = words("--objectives shuffle --sizes L1-H16-A2 --days 2 --steps 2 --out study --seeds 1 --data", corpus)
        passed = ["--train-args", "--seq-len 32 --batch-size 8", "--finetune-args", "--epochs 1"]
        compare.main([*grid, *passed, *words("--task-data", glue, *flags), *also])
        return Path("study/report.md").read_text()

    return conduct


def files_of(folder):
    """When each checkpoint and each score was written."""
    paths = [path for name in ("*.pt", "result.json", "probe-*.json") for path in Path(folder).rglob(name)]
    return {path: path.stat().st_mtime_ns for path in paths}


def test_a_probed_study_has_the_commands_scores_with_floors_and_curves(conduct, bank):
    text = conduct("--objectives mlm shuffle --pretrain-seeds 1 2 --every-day --probe", bank, with_figures=True)
    probe.main(words("--json alone.json --data", bank, "--ckpt", *Path().glob("study/runs/mlm*/day2.pt")))
    alone, rows = read_json("alone.json"), table("study")
    assert float(rows["mlm"]["Part of speech"]) == pytest.approx(sum(model["pos"] for model in alone["models"]) / 2)
    assert list(rows) == ["mlm", "shuffle", "no pretraining"] and rows["no pretraining"]["Seeds"] == "2"
    assert text.startswith("# Results\n\n- **Part of speech (dev accuracy):** `") and "95% interval" in text
    assert (
        f"most frequent tag | {alone['most_frequent_tag']['pos']:.1f}" in text
        and "| trivial: the majority class |" in text
    )
    assert len(list(Path().glob("study/runs/*/day1-results/probe-*.json"))) == 4
    assert not list(Path("study").rglob("results.json")) and "Old scores" not in text
    pictures = {path.stem for path in Path("study").glob("*.png")}
    assert {"scores-pos", "scores-deprel"} < pictures and all(
        Path(f"study/{name}.pdf").read_bytes()[:4] == b"%PDF" for name in pictures
    )
    paper = Path("study/scores.tex").read_text()
    assert r"\toprule" in paper and "not significantly different" in paper and "Hardware" not in paper


def leads():
    return list(csv.DictReader(Path("study/leads.csv").read_text().splitlines()))


@pytest.mark.parametrize("edited", ["my.py", "helper.py"])
def test_an_edited_objective_is_a_new_arm_and_never_a_seed_of_the_old_one(conduct, edited):
    Path("my.py").write_text(MINE.replace("plainbert.objectives", "helper"))
    Path("helper.py").write_text("from plainbert.objectives import Objective, random, shuffle")
    flags = "--objectives shuffle my.py:MINE --tasks cola"
    assert "Old scores" not in conduct(flags)
    before = files_of("study/runs")
    (folder,) = Path("study/runs").glob("my.MINE*")
    Path(edited).write_text(Path(edited).read_text() + "\nUNUSED = 1")
    text = conduct(flags, "--pretrain-seeds 1 2")
    old, new = (name for name, row in sorted(table("study").items(), key=lambda one: one[1]["Seeds"]) if "MINE" in name)
    assert [table("study")[name]["Seeds"] for name in (old, new, "shuffle")] == ["1 x 1", "2 x 1", "2 x 1"]
    (warning,) = [line for line in text.splitlines() if "Old scores" in line]
    assert f"pretrained `{old}`." in warning and warning.endswith(str(folder))
    assert before.items() <= files_of("study/runs").items()
    shutil.move(folder, "old")
    assert "Old scores" not in conduct(flags) and table("study")["my.py:MINE"]["Seeds"] == "2 x 1"


def test_runs_of_an_edited_method_are_not_ranked_with_the_others(conduct, monkeypatch):
    conduct("--objectives mlm shuffle --tasks cola")
    monkeypatch.setattr(identity, "todays_edits", lambda: {"train.py": "abcdef12"})
    text = conduct("--objectives shuffle random --tasks cola")
    assert "## Scores: train.py abcdef" in text and len(list(Path("study/runs").iterdir())) == 4
    assert not [lead for lead in leads() if {lead["Pretraining"], lead["Other"]} == {"mlm", "random"}]


def test_with_allow_edits_a_study_keeps_its_work_and_ranks_a_new_arm_with_it(conduct, monkeypatch):
    conduct("--objectives mlm --tasks cola")
    before = files_of("study/runs")
    monkeypatch.setattr(identity, "todays_edits", lambda: {"support/monitor.py": "abcdef12"})
    text = conduct("--objectives mlm shuffle --tasks cola --allow-edits")
    assert before.items() <= files_of("study/runs").items() and len(list(Path("study/runs").iterdir())) == 2
    assert len(leads()) == 3 and "`--allow-edits` let runs of `mlm` count" in text and "Old scores" not in text
    after = files_of("study/runs")
    assert conduct("--objectives mlm shuffle --tasks cola") == text and files_of("study/runs") == after


@pytest.mark.parametrize("kind", ["data", "settings"])
def test_arms_that_were_scored_differently_share_no_lead_or_mark_until_they_are_scored_alike(conduct, glue, kind):
    shutil.copytree(glue, "other")
    with open("other/RTE/dev.tsv", "a") as file:
        file.write("the cat\tthe dog\tentailment\n")
    change = "--task-data other" if kind == "data" else "--finetune-args=--lr=1e-7"
    conduct("--objectives mlm --tasks rte")
    text = conduct("--objectives shuffle --tasks rte", change)
    rows, other = table("study"), f"RTE (other {kind} 1)"
    assert f"{other} and RTE are not compared" in text and ("was fixed, and not tuned" in text) == (kind == "settings")
    assert rows["mlm"][other] and not rows["mlm"]["RTE"] and rows["shuffle"]["RTE"] and not rows["shuffle"][other]
    assert [{lead["Pretraining"], lead["Other"]} for lead in leads()] == [{"shuffle", "no pretraining"}]
    assert not any(set(line) & set("*~+") for line in text.splitlines() if "| mlm |" in line)
    (line,) = [line for line in Path("study/scores.tex").read_text().splitlines() if line.startswith("{mlm}")]
    assert "mathbf" not in line and "dagger" not in line
    assert all(other in Path("study", name).read_text() for name in ("table1.tex", "scores.tex", "seeds.csv"))

    assert "not compared" not in conduct("--objectives shuffle mlm --tasks rte", change) and len(leads()) == 3


def test_other_flags_train_another_run_even_after_last_pt_is_deleted(conduct):
    conduct("--tasks cola")
    only("study/runs/*/last.pt").unlink()
    conduct("--tasks cola", also=["--train-args", "--seq-len 16 --batch-size 8"])
    assert sorted(table("study")) == ["no pretraining", "shuffle, --seq-len 16", "shuffle, --seq-len 32"]


def test_baselines_of_one_name_in_two_folders_each_have_a_row(conduct, checkpoints, monkeypatch):
    shutil.copy(checkpoints["mlm"], "m.pt")
    Path("below").mkdir()
    monkeypatch.chdir("below")
    shutil.copy(checkpoints["shuffle_random"], "m.pt")
    conduct("--tasks cola --baseline ../m.pt m.pt")
    assert {"../m.pt", "m.pt"} < table("study").keys()
    assert (
        "CoLA: dev Matthews correlation" in (paper := Path("study/scores.tex").read_text()) and r"1 $\times$ 1" in paper
    )


def test_a_report_reads_each_scored_day_file_once_and_no_other(conduct, monkeypatch):
    conduct("--tasks cola")
    opened, digest = [], rows.digest
    monkeypatch.setattr(rows, "digest", lambda path: opened.append(path.name) or digest(path))
    monkeypatch.delattr(checkpoint, "read")
    conduct("--report-only")
    assert opened == ["day2.pt"]


@pytest.mark.parametrize("name", ["report.md", "seeds.csv", "table1.tex", "seeds.png"])
def test_a_users_file_by_the_name_of_a_reports_stays(conduct, name):
    Path("study").mkdir()
    Path("study", name).write_text("# Results\n\nMy own, with Matplotlib.")
    with pytest.raises(UserError, match="no earlier output"):
        conduct("--tasks cola", with_figures=True)
    assert "My own" in Path("study", name).read_text() and Path("study/runs").exists() == name.endswith("png")


def test_scores_of_another_fine_tuner_are_named_in_a_report_and_redone_by_the_study(conduct, monkeypatch):
    conduct("--tasks cola")
    monkeypatch.setitem(identity.VERSIONS, "fine-tuning", "later")
    assert "fine-tuned or probed `shuffle`" in conduct("--report-only")
    assert "Old scores" not in conduct("--tasks cola")


def test_a_replicate_is_another_seed_and_nothing_else(conduct, corpus):
    conduct("--tasks cola")
    shutil.copytree(corpus, "renamed")
    conduct("--tasks cola --data renamed")
    (folder,) = Path("study/runs").iterdir()
    shutil.copytree(folder, "study/runs/twin")
    assert "count as one" in conduct("--tasks cola", also=["--also", "shuffle --precision bf16"])
    seeds = {name: row["Seeds"] for name, row in table("study").items()}
    assert seeds == {"shuffle": "1 x 1", "shuffle, --precision bf16": "1 x 1", "no pretraining": "1"}


def test_every_finished_result_appears(conduct):
    conduct("--objectives mlm shuffle --tasks cola")
    gains = conduct("--tasks rte").partition("## Gain")[2].partition("##")[0]
    rows = table("study")
    assert all(rows[name]["CoLA"] and rows[name]["RTE"] for name in ("shuffle", "no pretraining"))
    (line,) = [line for line in gains.splitlines() if "| shuffle |" in line]
    assert all(cell.strip() for cell in line.split("|")[1:-1])

    for path in Path("study").rglob("*.pt"):
        os.remove(path)
    conduct("--objectives mlm shuffle --tasks cola")
    assert table("study") == rows and not list(Path("study").rglob("*.pt"))


def test_a_whole_study_is_continued(conduct, bank):
    conduct("--objectives mlm shuffle --pretrain-seeds 1 2 --probe", bank)
    before = files_of("study")
    compare.main(words("--continue-from study --out longer --steps 3 --probe", bank))
    rows = table("longer")
    assert [(name, row["Seeds"], row["Steps"]) for name, row in rows.items()][:2] == [
        ("mlm", "2", "3"),
        ("shuffle", "2", "3"),
    ]
    earlier, later = (load(next(Path(out).glob("runs/mlm*seed2*/day2.pt"))) for out in ("study", "longer"))
    assert later["epoch"] == pytest.approx(earlier["epoch"] * 5 / 2) and files_of("study") == before
    assert "another folder" in refused(compare.main, "--continue-from study --out study --steps 3")
