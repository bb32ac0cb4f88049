import csv
import json
import re
import shlex
import shutil
import signal
import statistics
import sys
import time
from pathlib import Path

import pytest
import warm
from helpers import load, read_json, refused, run, table, words

import finetune
import train
from support.cli import UserError
from tools import compare
from tools.compare import costs

TRAIN = "--seq-len 32 --batch-size 8 --log-every 5 --precision fp32"
TUNE = "--epochs 2 --lr 1e-2 --max-train 16 --precision fp32"
WITH_WARM_JOBS = """
import functools, runpy, types, warm
from tools.compare import commands
commands.subprocess = types.SimpleNamespace(Popen=functools.partial(warm.Popen, context=warm.FORK))
runpy.run_module("tools.compare", run_name="__main__")
"""


def study(corpus, glue, out, *more):
    grid = words("--sizes L1-H16-A2 --days 2 --tasks stsb cola --seeds 1 2 --data", corpus, "--task-data", glue)
    return [*grid, "--out", str(out), "--train-args", TRAIN, "--finetune-args", TUNE, *words(*more)]


def best_scores(pattern, task):
    return [read_json(path)["best"] for path in sorted(Path().glob(f"{pattern}/{task}/*/seed*/result.json"))]


def test_an_interrupted_study_finishes_and_its_report_matches_the_results(corpus, glue, tmp_path, warm_processes):
    out = tmp_path / "study"
    flags = study(corpus, glue, out, "--steps 200")
    with open("errors.txt", "w") as errors:
        process = warm.Popen([sys.executable, "-c", WITH_WARM_JOBS, *flags], stderr=errors)
    while not list(out.glob("runs/shuffle_random*/day1.pt")):
        assert process.poll() is None
        time.sleep(0.005)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 1 and "the same command continues" in Path("errors.txt").read_text()
    (stopped,) = out.glob("runs/shuffle_random*/last.pt")
    assert 100 <= load(stopped)["step"] < 200
    finished = {path: path.stat().st_mtime_ns for path in out.glob("runs/*/day*.pt")}

    compare.main(flags)
    assert len(finished) == 3 and finished == {path: path.stat().st_mtime_ns for path in finished}
    rows, text = table(out), (out / "report.md").read_text()
    folders = {"mlm": "mlm*/day2-results", "shuffle_random": "shuffle*/day2-results", "no pretraining": "*/*scratch*"}
    assert list(rows) == list(folders)
    for name, folder in folders.items():
        stsb, cola = (best_scores(f"study/runs/{folder}", task) for task in ("stsb", "cola"))
        assert len(stsb) == len(cola) == 2
        assert float(rows[name]["STS-B"]) == pytest.approx(statistics.mean(stsb))
        assert float(rows[name]["STS-B std"]) == pytest.approx(statistics.stdev(stsb))
        assert float(rows[name]["Mean of 2"]) == pytest.approx(statistics.mean(stsb + cola))
        shown = f"{statistics.mean(stsb):.1f} ({statistics.stdev(stsb):.1f})"
        assert shown in text and shown in (out / "table1.tex").read_text()
    assert [rows["mlm"][key] for key in ("Seeds", "Steps", "Ended by")] == ["1 x 2", "200", "steps"]
    assert int(rows["shuffle_random"]["Tokens"]) == load(stopped)["tokens"]
    assert "was capped" in text and "not compared" not in text and "as published" not in text
    assert sorted(path.name for path in out.glob("*.png")) == ["loss-L1-H16-A2.png", "scores-glue.png", "seeds.png"]


def test_seeds_rates_days_and_baselines(corpus, glue, checkpoints, in_process):
    shutil.copy(checkpoints["mlm"], "=a&b.pt")
    more = "--objectives random --steps 4 --pretrain-seeds 1 2 --lrs 0.001 0.01 --every-day --baseline =a&b.pt"
    compare.main(study(corpus, glue, "study", more))
    rows = table("study")
    assert list(rows) == ["random, --lr 0.001", "random, --lr 0.01", "no pretraining", "'=a&b.pt"]
    scores = best_scores("study/runs/*lr0.01/day2-results", "stsb")
    assert len(scores) == 4 and float(rows["random, --lr 0.01"]["STS-B"]) == pytest.approx(statistics.mean(scores))
    assert len(best_scores("study/runs/*/day1-results", "stsb")) == 8
    assert r"=a\&b.pt" in Path("study/table1.tex").read_text()
    leads = [one for one in csv.DictReader(Path("study/leads.csv").read_text().splitlines()) if one["Score"] == "STS-B"]
    assert len({frozenset([one["Pretraining"], one["Other"]]) for one in leads}) == len(leads) == 6
    for one in leads:
        gap = float(rows[one["Pretraining"]]["STS-B"]) - float(rows[one["Other"]]["STS-B"])
        assert gap >= 0 and float(one["Lead"]) == pytest.approx(gap, abs=0.006)
        assert float(one["High"]) - gap == pytest.approx(gap - float(one["Low"]), abs=0.011)


def test_no_pretraining_and_baselines_get_as_many_replicates_as_the_rest(corpus, glue, checkpoints, in_process):
    command = study(corpus, glue, "study", "--objectives random --steps 2 --pretrain-seeds 1 2 --seeds 1")
    compare.main([*command, "--baseline", peer := str(checkpoints["mlm"])])
    seeds = {name: row["Seeds"] for name, row in table("study").items()}
    assert seeds == {"random": "2 x 1", "no pretraining": "2", peer: "2"}
    assert "one fine-tuning seed" not in Path("study/report.md").read_text()


def test_one_command_prepares_the_corpus_and_compares_two_recipes(glue, in_process):
    Path("my text.txt").write_text("\n\n".join(f"The cat number {n} sat down. Then it left." for n in range(200)))
    command = study("mine", glue, "study", "--objectives random --steps 4 --jobs 2")
    command += ["--prepare", "'my text.txt' --tokenizer train --vocab-size 300", "--also", "random --recipe fast"]
    compare.main([*command, "--finetune-args", f"{TUNE} --pooling mean"])
    assert read_json("mine/meta.json")["sources"] == ["my text.txt"]
    rows, text = table("study"), Path("study/report.md").read_text()
    assert "not compared" not in text and len(rows) == 4

    seeds = list(csv.DictReader(Path("study/seeds.csv").read_text().splitlines()))
    assert len(seeds) == 4 * 2 * 2
    for recipe, arch, folder in [("paper", "bert", "*seed1"), ("fast", "modern", "*fast*")]:
        name = f"random, --recipe {recipe}"
        own, untrained = (best_scores(f"study/runs/{folder}/day2{end}-results", "stsb") for end in ("", "-scratch"))
        assert [float(line["Best"]) for line in seeds if (line["Pretraining"], line["Task"]) == (name, "stsb")] == own
        assert float(rows[f"no pretraining, --arch {arch}, --recipe {recipe}"]["STS-B"]) == pytest.approx(
            statistics.mean(untrained)
        )
        (line,) = [line for line in text.partition("## Gain")[2].partition("##")[0].splitlines() if name in line]
        gain = statistics.mean(own) - statistics.mean(untrained)
        assert float(line.split("|")[4].strip(" ~")) == pytest.approx(gain, abs=0.051)


def test_a_corpus_of_other_text_or_flags_than_prepare_names_is_refused(glue, in_process):
    text = "\n\n".join(f"The cat number {n} sat down. Then it left." for n in range(200))
    Path("a.txt").write_text(text)
    Path("b.txt").write_text(text)
    command = study("mine", glue, "study", "--objectives random --steps 1 --tasks cola --seeds 1 --prepare")
    compare.main([*command, "a.txt --tokenizer train --vocab-size 300"])
    compare.main([*command, "./a.txt --vocab-size 300 --tokenizer train"])
    for other in ("b.txt --tokenizer train --vocab-size 300", "a.txt --tokenizer train --vocab-size 301", None):
        if not other:
            Path("a.txt").write_text(text.replace("cat", "dog"))
        with pytest.raises(UserError, match="prepared from other text or flags"):
            compare.main([*command, other or "a.txt --tokenizer train --vocab-size 300"])


def test_pretrainings_take_turns_and_end_as_they_would_without(corpus, glue, in_process, capsys):
    more = "--steps 3 --tasks cola --seeds 1"
    compare.main(study(corpus, glue, "turns", more, "--turns 0.001s"))
    assert re.findall(r"^(\w+), [\d,]+ parameters", capsys.readouterr().out, re.M) == ["mlm", "shuffle_random"] * 3
    compare.main(study(corpus, glue, "whole", more))
    for name in ("mlm", "shuffle_random"):
        one, other = (load(next(Path(out).glob(f"runs/{name}*/day2.pt")))["model"] for out in ("turns", "whole"))
        assert all(one[key].equal(other[key]) for key in one)


@pytest.mark.parametrize("turns", ["", "--turns 10m"])
def test_pretrainings_run_side_by_side(corpus, bank, capsys, monkeypatch, warm_processes, turns):
    monkeypatch.setattr(compare.figures, "draw", lambda *arguments: {})
    flags = words("--out study --sizes L1-H16-A2 --steps 2 --pretrain-jobs 2 --data", corpus, "--probe", bank, turns)
    compare.main([*flags, "--train-args", TRAIN])
    printed = capsys.readouterr().out
    assert printed.index("2 of 2: train.py") < printed.index("has ended")
    assert [table("study")[name]["Steps"] for name in ("mlm", "shuffle_random")] == ["2", "2"]


def test_rows_with_flags_of_their_own_get_folders_of_their_own(capsys):
    rows = ["mlm", "mlm --lr 1e-3", "mlm --lr 1e+3", "mlm --stop-words ../a/b", "mlm --lr 1e-3"]
    compare.main([*words("--out study --objectives mlm --tasks rte cola --jobs 2 --dry-run --also"), *rows])
    commands = [shlex.split(line) for line in capsys.readouterr().out.splitlines() if ".py " in line]
    folders = [Path(command[-1]) for command in commands if command[1] == train.__file__]
    assert len(set(folders)) == len(folders) == 4 and {folder.parent for folder in folders} == {Path("study/runs")}
    assert [command[3] for command in commands[4:]] == ["rte", "cola"] * 5


def test_a_report_on_runs_made_by_hand_says_what_differs(corpus, glue):
    for out, flags in {
        "a": "--steps 2",
        "b": "--objective mlm --day-length 0.001s",
        "c": "--exit-after 0.001s",
    }.items():
        run(train.main, TRAIN, "--size L1-H16-A2 --data", corpus, "--out", out, flags)
    shutil.copytree(glue / "STS-B", "glue/STS-B")
    shutil.copy("glue/STS-B/train.tsv", "glue/STS-B/dev.tsv")  # the labels are random, and an arm must beat the mean
    for out, flags in {"a": "", "b": "--lr 1e-4"}.items():
        run(finetune.main, f"--task stsb --seeds 1 --ckpt {out}/day5.pt --data glue", TUNE, "--epochs 10", flags)
    config = read_json("a/config.json") | {"code": "other", "hardware": "other", "corpus": ["wikibooks"]}
    config["settings"] |= {"steps": None, "day_length": 86400, "size": "small"}
    config["inputs"]["corpus (--data)"] = "other"
    Path("a/config.json").write_text(json.dumps(config))

    run(compare.main, "--report-only --out report --runs a b c")
    text = Path("report/report.md").read_text()
    assert (
        len(re.findall(r"## Scores: .*corpus", text)) == 2
        and "version other" in text
        and "## Scores: 0.005s, 1 x" in text
    )
    assert "they differ in --lr" in text and "c has not finished" in text and "is the only arm" in text
    assert "| small | shuffle_random, as published | 84.6 |" in text and table("report")["mlm"]["Ended by"] == "time"


def test_sizes_are_marked_on_the_pareto_front_and_flags_go_to_their_objective(corpus, glue, checkpoints, in_process):
    arguments = study(corpus, glue, "study", "--objectives mlm distill --sizes L1-H16-A2 L3-H32-A2 --steps 2 --seeds 1")
    compare.main([*arguments, "--train-args", f"{TRAIN} --teacher {checkpoints['mlm']}"])
    lines = Path("study/report.md").read_text().partition("## Sizes")[2].splitlines()
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| L")]
    assert [row[:2] for row in cells] == [
        [size, name] for size in ("L3-H32-A2", "L1-H16-A2") for name in ("mlm", "distill")
    ]
    (small,) = Path("study/runs").glob("mlm-L1*/day2.pt")
    weights = sum(weight.numel() for name, weight in load(small)["model"].items() if name.startswith("encoder."))
    assert cells[2][3] == f"{weights:,}" and cells[2][4] == cells[3][4] and "yes" in (cells[2][5], cells[3][5])
    points = [(-80, 10, 1), (-90, 20, 2), (-85, 20, 3), (-80, 10, 1), (-70, 30, 0.5), (-80, 10, 1.5)]
    assert costs.on_front(points) == [True, True, False, True, True, False]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--task-data missing", "missing does not exist"),
        ("--data missing", "no corpus at missing"),
        ("--baseline missing.pt", "no checkpoint missing.pt"),
        ("--train-args --seed=3", "may not hold --seed"),
        ("--train-args --batch-size=9999", "too few for a step"),
        ("--finetune-args --epoch", "unrecognized"),
        ("--also shufle", "an objective and flags"),
        ("--prepare --out=elsewhere", "may not hold --out"),
        ("--prepare sample --data sample", "another name than sample"),
        ("--steps 1 2 --day-length 1s 2s", "not both"),
        ("--ranks 9", "ranks no sequence"),
        ("--ranks 2 --pretrain-jobs 2", "only one of them"),
    ],
)
@pytest.mark.parametrize("dry_run", ["", "--dry-run"])
def test_mistakes_show_before_any_training(corpus, glue, more, message, dry_run):
    with pytest.raises(UserError, match=message):
        compare.main(study(corpus, glue, "study", more, dry_run))
    assert not Path("study").exists()


def test_a_dry_run_of_the_papers_grid(capsys):
    run(compare.main, "--paper --ranks 2 --out study --dry-run")
    lines = capsys.readouterr().out.splitlines()
    pretrainings = [shlex.split(line) for line in lines if "train.py" in line]
    assert len(pretrainings) == 18 and all("--nproc_per_node" in command for command in pretrainings)
    assert sum("finetune.py" in line for line in lines) == 18 * 5 + 3 + 1
    assert not Path("study").exists()
    assert "no finished run" in refused(compare.main, "--report-only --out study")
