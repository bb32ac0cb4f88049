"""A study over time: probed, edited, renamed, added to, cleaned up and continued."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import load, read_json, refused, table, words

from support import files
from tools import compare, probe
from tools.compare import figures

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
        monkeypatch.setattr(figures, "draw", DRAW if with_figures else lambda *arguments: [])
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
    assert text.startswith("# Results\n\n- **Part of speech:** `") and "95% interval" in text
    assert f"most frequent tag | {alone['most_frequent_tag']['pos']:.1f}" in text and "| majority class |" in text
    assert len(list(Path().glob("study/runs/*/day1-results/probe-*.json"))) == 4
    assert not list(Path("study").rglob("results.json")) and "Old scores" not in text
    pictures = {path.stem for path in Path("study").glob("*.png")}
    assert {"scores-pos", "scores-deprel"} < pictures and all(
        Path(f"study/{name}.pdf").read_bytes()[:4] == b"%PDF" for name in pictures
    )
    paper = Path("study/scores.tex").read_text()
    assert r"\toprule" in paper and "not significantly different" in paper and "Hardware" not in paper


def test_scores_of_an_edited_objective_are_called_old_and_redone_only_on_request(conduct):
    Path("my.py").write_text(MINE)
    flags = "--objectives shuffle my.py:MINE --tasks cola"
    assert "Old scores" not in conduct(flags)
    before = files_of("study/runs")
    Path("my.py").write_text(MINE.replace("import Objective, random", "import Objective, shuffle as random"))
    (folder,) = Path("study/runs").glob("my.MINE*")
    (warning,) = [line for line in conduct(flags).splitlines() if "Old scores" in line]
    assert "`my.py:MINE` came from other code" in warning and warning.endswith(str(folder))
    assert "`shuffle`" not in warning and files_of("study/runs") == before
    shutil.move(folder, "old")
    assert "Old scores" not in conduct(flags)


@pytest.mark.parametrize(
    ("edited", "stages"),
    [
        ("train.py", {"pretraining"}),
        ("extras/fast.py", {"pretraining"}),
        ("extras/systems/electra.py", {"pretraining"}),
        ("finetune.py", {"fine-tuning"}),
        ("support/results.py", {"fine-tuning"}),
        ("support/budget.py", {"pretraining"}),
        ("tools/probe.py", {"probe"}),
        ("model.py", set(files.STAGES)),
        ("tools/compare/report.py", set()),
    ],
)
def test_an_edit_changes_the_hash_of_each_stage_that_runs_it(monkeypatch, edited, stages):
    Path(edited).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(files.ROOT / edited, edited)
    monkeypatch.setattr(files, "ROOT", Path())
    before = {stage: files.product_hash.__wrapped__(stage) for stage in files.STAGES}
    Path(edited).write_text("edited")
    assert {stage for stage in files.STAGES if files.product_hash.__wrapped__(stage) != before[stage]} == stages


def test_scores_of_another_fine_tuner_stay_in_use_and_are_named(conduct, monkeypatch):
    conduct("--tasks cola")
    before, of_product = table("study"), files.product_hash
    monkeypatch.setattr(files, "product_hash", lambda stage: "edited" if stage == "fine-tuning" else of_product(stage))
    assert "when fine-tuned or probed" in conduct("--tasks cola") and table("study") == before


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
    gains = conduct("--tasks rte").partition("## Gain")[2]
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
