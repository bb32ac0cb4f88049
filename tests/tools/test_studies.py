"""A study over time: probed, edited, renamed, added to, cleaned up and continued."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import load, read_json, refused, table, words

from support import identity
from support.cli import UserError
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


def test_scores_are_called_old_after_an_edit_to_a_helper(conduct):
    Path("my.py").write_text(MINE.replace("plainbert.objectives", "helper"))
    Path("helper.py").write_text("from plainbert.objectives import Objective, random")
    assert "Old scores" not in conduct("--objectives my.py:MINE --tasks cola")
    Path("helper.py").write_text("from plainbert.objectives import Objective, shuffle as random")
    assert "`my.py:MINE` came from other code" in conduct("--objectives my.py:MINE --tasks cola")


def test_rows_scored_on_different_data_get_no_verdict_lead_or_mark_until_they_are_scored_alike(conduct, glue):
    shutil.copytree(glue, "other")
    with open("other/RTE/dev.tsv", "a") as file:
        file.write("the cat\tthe dog\tentailment\n")
    conduct("--objectives mlm --tasks rte cola")
    text = conduct("--objectives shuffle --tasks rte cola --task-data other")
    rows = table("study")
    assert text.startswith("# Results\n\n- **No verdict for rte.** The rows were scored on different data")
    assert rows["mlm"]["RTE (other data 1)"] and not rows["mlm"]["RTE"] and rows["shuffle"]["RTE"]
    assert {line.split(",")[0] for line in Path("study/leads.csv").read_text().splitlines()} == {"Score", "CoLA"}
    for cells in (line.split(" | ") for line in text.splitlines() if line.startswith("| L1-H16-A2")):
        assert not any(set(cell) & set("*~+?") for cell in (cells[2], *cells[4:6]))
    assert all("other data" in Path("study", name).read_text() for name in ("table1.tex", "scores.tex"))
    assert "rte-other-data-1" in Path("study/seeds.csv").read_text()

    text = conduct("--objectives shuffle mlm --tasks rte cola --task-data other")
    assert "other data" not in text and "No verdict" not in text and "RTE," in Path("study/leads.csv").read_text()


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
    assert "when fine-tuned or probed" in conduct("--report-only")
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
