import os
import shutil
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import ROOT, free_port, labelled, load, only, read_json, read_jsonl, run, script
from scipy import stats
from sklearn import metrics

import finetune
from extras.finetuning import metrics as own_metrics
from extras.finetuning import predicting
from support import checkpoint, results
from support import tokenizer as tokenizers
from support.cli import UserError
from support.examples import Example, sample
from tools import demo


@pytest.mark.parametrize("seed", range(10))
def test_metrics_equal_scikit_learn_and_scipy(seed):
    rng = np.random.default_rng(seed)
    a, b = rng.integers(0, 2, (2, 50)).tolist()
    assert finetune.accuracy(a, b) == pytest.approx(metrics.accuracy_score(b, a))
    assert finetune.f1(a, b) == pytest.approx(metrics.f1_score(b, a))
    assert finetune.matthews(a, b) == pytest.approx(metrics.matthews_corrcoef(b, a))
    a, b = rng.integers(0, 9, (2, 12)).tolist()
    assert own_metrics.macro_f1(a, b) == pytest.approx(metrics.f1_score(b, a, average="macro"))
    x, y = rng.normal(size=(2, 50)).round(1).tolist()
    assert finetune.spearman(x, y) == pytest.approx(stats.spearmanr(x, y).statistic)
    assert finetune.pearson(x, y) == pytest.approx(stats.pearsonr(x, y).statistic)


def test_constant_predictions_score_zero():
    assert finetune.spearman([0.1] * 3, [1, 2, 3]) == finetune.matthews([1, 1, 1], [0, 1, 1]) == 0
    assert finetune.f1([0, 0], [0, 0]) == 0


def test_exact_scores_have_no_loss():
    scores = torch.tensor([0.5, 3.0, 4.5])
    assert finetune.Scores().loss(scores[:, None], scores, None) == 0


def test_rows_equal_the_tokenizers_own_and_keep_text_as_text(corpus):
    tokenizer, oracle = tokenizers.load(corpus), tokenizers.load(corpus).backend
    oracle.enable_truncation(16)
    texts = [" cat" * n for n in (1, 5, 7, 30)] + ["a <mask> b </s> c<pad>"]
    examples = [Example("", first, second, 0) for first in texts for second in [None, *texts]]
    for example, row in zip(examples, finetune.Classes().features(examples, tokenizer, 16, False), strict=True):
        assert list(row.ids) == oracle.encode(example.text, example.text2).ids
        assert tokenizer.mask_id not in row.ids and tokenizer.pad_id not in row.ids


def test_all_of_glue_with_leaderboard_files(tune, glue, capsys):
    merged = tune("--task glue --seeds 1 2 --predict --data", glue)
    tasks = merged["tasks"]
    assert {name: task["metric"] for name, task in tasks.items()} == {
        **dict.fromkeys(["sst2", "mrpc", "mnli", "qnli", "rte"], "accuracy"),
        **{"cola": "matthews", "stsb": "spearman", "qqp": "f1"},
    }
    for task in tasks.values():
        best = [one["best"] for one in task["runs"]]
        assert (task["mean"], task["std"]) == pytest.approx((np.mean(best), np.std(best, ddof=1)))
        assert (task["train_rows"], task["dev_rows"]) == (20, 20)
    by_seed = [np.mean([task["runs"][i]["best"] for task in tasks.values()]) for i in (0, 1)]
    assert merged["glue_average"] == pytest.approx({"mean": np.mean(by_seed), "std": statistics.stdev(by_seed)})
    assert "dev_mismatched_accuracy" in capsys.readouterr().out

    dev = read_jsonl(only("out/rte/*/seed1/dev.jsonl"))
    assert 100 * np.mean([row["prediction"] == row["label"] for row in dev]) == tasks["rte"]["runs"][0]["best"]
    files = {path.stem: path.read_text().splitlines() for path in Path("out").glob("*/*/seed1/*.tsv")}
    assert set(files) == {"CoLA", "SST-2", "MRPC", "STS-B", "QQP", "MNLI-m", "MNLI-mm", "QNLI", "RTE"}
    assert all(lines[0] == "index\tprediction" and len(lines) == 21 for lines in files.values())
    assert files["RTE"][1] in ("0\tentailment", "0\tnot_entailment") and files["QQP"][1] in ("0\t0", "0\t1")


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_a_custom_task_is_learnt_and_its_best_model_scores_the_same(tune, pets, pooling):
    with open(pets / "dev.csv", "a") as file:
        file.write("the hen saw the owl,\n")
    task = tune(f"--task custom --data pets --epochs 30 --lr 3e-3 --save-best --pooling {pooling}")["tasks"]["custom"]
    assert (
        task["mean"] == 100 and task["std"] is None and task["dev_rows"] == 24 and task["model"]["pooling"] == pooling
    )
    unlabelled = read_jsonl(only("out/*/*/*/dev.jsonl"))[-1]
    assert 1 / 3 < unlabelled.pop("probability") <= 1
    assert unlabelled == {"index": 24, "prediction": "Hen", "label": None}

    merged = tune("--task custom --data pets --eval-only --ckpt", only("out/*/*/*/best.pt"))
    assert merged["tasks"]["custom"]["runs"][0]["scores"] == task["runs"][0]["scores"]
    assert merged["model"]["pooling"] == pooling and "glue_average" not in merged


def test_squad_is_learnt(tune, glue):
    task = tune("--task squad --epochs 10 --lr 3e-3 --max-length 48 --data", glue)["tasks"]["squad"]
    assert task["metric"] == "f1" and task["mean"] == task["runs"][0]["scores"]["exact_match"] == 100
    assert read_json(only("out/*/*/*/dev.json")) == {f"q{i}": "12 kittens" for i in range(12)}


def test_the_best_score_is_the_best_of_the_history(tune, glue):
    (one,) = tune("--task stsb --epochs 12 --lr 1e-2 --eval-every 1 --no-early-stop --data", glue)["tasks"]["stsb"][
        "runs"
    ]
    assert one["best"] == max(score for _, score in one["history"]) > one["last"] == one["history"][-1][1]


def test_padding_takes_no_share_of_a_spans_loss():
    mask = torch.tensor([[True, True, False, False]])
    assert finetune.Spans().loss(torch.zeros(1, 4, 2), torch.tensor([[0, 1]]), mask) == pytest.approx(np.log(2))


def test_each_epoch_has_every_row_once_in_a_new_order():
    batches = finetune.shuffled_batches(range(50), 20, seed=1)
    first, second = ([row for _ in range(3) for row in next(batches)] for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(50)) and first != second


def test_the_learning_rate_follows_the_usual_linear_schedule(tune, pets, monkeypatch):
    rates = []
    monkeypatch.setattr(finetune, "train_step", lambda *arguments: rates.append(arguments[4]))
    tune("--task custom --data pets --batch-size 1 --lr 1")
    theirs = transformers.get_linear_schedule_with_warmup(torch.optim.SGD([torch.zeros(1)]), 6, 97).lr_lambdas[0]
    assert rates == pytest.approx([theirs(step) for step in range(1, 97)])


@pytest.fixture
def started_from(tune, pets, monkeypatch):
    """The network that each seed begins with."""

    def started_from(*flags):
        networks = []
        monkeypatch.setattr(finetune, "loop", lambda network, *rest: networks.append(network) or [])
        tune("--task custom --data pets", *flags)
        return networks

    return started_from


def test_what_is_inherited_and_what_each_seed_draws(started_from, pretrain):
    path = pretrain("run", "--objective mlm_sop --steps 1 --dropout 0") / "day5.pt"
    saved = load(path)["model"]
    first, second = started_from("--seeds 1 2 --ckpt", path)
    (fresh,) = started_from("--from-scratch --ckpt", path)
    for name in ("encoder.tokens.weight", "pooler.weight"):
        assert first.state_dict()[name].equal(saved[name]) and not fresh.state_dict()[name].equal(saved[name])
    assert not first.output.weight.equal(second.output.weight)
    assert first.encoder.config.dropout == 0.1


def test_predictions_are_made_without_dropout(tune, glue):
    tune("--task mrpc --save-best --data", glue)
    tune("--task mrpc --eval-only --out again --data", glue, "--ckpt", only("out/*/*/*/best.pt"))
    first = only("out/*/*/*/dev.jsonl").read_text()
    assert '"probabilit' in first and first == only("again/*/*/*/dev.jsonl").read_text()


def test_a_finished_seed_is_run_again_for_what_it_lacks(tune, glue):
    tune("--task stsb --data", glue)
    tune("--task stsb --save-best --data", glue)
    assert only("out/*/*/*/best.pt")
    tune("--task stsb --predict --data", glue)
    assert only("out/*/*/*/STS-B.tsv")


def test_submitted_scores_stay_in_their_range():
    task = finetune.TASKS["stsb"]
    predicting.write_submission(Path(), task, "test", [-0.2, 2.5, 5.1])
    assert Path("STS-B.tsv").read_text().split()[3::2] == ["0.000", "2.500", "5.000"]


def test_a_capped_dev_set_keeps_the_labelled_rows():
    examples = [Example(str(i), "", None, None if i % 10 else 1) for i in range(50)]
    assert sample(examples, 5) == examples[::10]


def test_a_sweep_continues_and_no_result_replaces_another(tune, pets, checkpoints, monkeypatch):
    real, trained = finetune.loop, []

    def crash_once(network, job, seed, *rest):
        trained.append(seed)
        if len(trained) == 2:
            raise KeyboardInterrupt
        return real(network, job, seed, *rest)

    monkeypatch.setattr(finetune, "loop", crash_once)
    with pytest.raises(KeyboardInterrupt):
        tune("--task custom --data pets --seeds 1 2 3")
    assert len(read_json("out/results.json")["tasks"]["custom"]["runs"]) == 1
    first = tune("--task custom --data pets --seeds 1 2 3")["tasks"]["custom"]
    assert trained == [1, 2, 2, 3]

    tune("--task custom --data pets --lr 1e-3")
    tune("--task custom --data pets --from-scratch")
    tune("--task custom --data pets --ckpt", checkpoints["shuffle_random"])
    (pets / "dev.csv").write_text("text,label\nthe cat,Cat\n")
    merged = tune("--task custom --data pets")
    assert trained[4:] == [1] * 4 and len(merged["others"]) == 4 and first in merged["others"]
    assert merged["tasks"]["custom"]["dev_rows"] == 1


def test_a_rehearsal_checkpoint_is_found_by_name_and_capped_aloud(checkpoints, capsys):
    Path("many.tsv").write_text(labelled(*"ab" * 300))
    Path("runs/a").mkdir(parents=True)
    torch.save({**load(checkpoints["mlm"]), "rehearsal": True}, "runs/a/day5.pt")
    run(finetune.main, "--task custom --data many.tsv --ckpt day5.pt --max-length 9000")
    task = read_json("runs/a/day5-results/results.json")["tasks"]["custom"]
    assert (len(task["runs"]), task["train_rows"], task["settings"]["max_length"]) == (1, 512, 512)
    notes = capsys.readouterr().err
    assert "rehearsal" in notes and "capped at the checkpoint's 512" in notes


def test_a_bare_name_is_the_one_real_run_or_else_the_newest_rehearsal(checkpoints):
    def add_run(name, is_rehearsal, age):
        Path("runs", name).mkdir(parents=True)
        torch.save({**load(checkpoints["mlm"]), "rehearsal": is_rehearsal}, f"runs/{name}/day5.pt")
        os.utime(f"runs/{name}/day5.pt", (1000 - age, 1000 - age))

    add_run("a", is_rehearsal=True, age=1)
    add_run("b", is_rehearsal=True, age=2)
    assert checkpoint.find("day5.pt") == Path("runs/a/day5.pt")
    add_run("c", is_rehearsal=False, age=3)
    assert checkpoint.find("day5.pt") == Path("runs/c/day5.pt")
    add_run("d", is_rehearsal=False, age=4)
    with pytest.raises(UserError, match="Name one of them: runs/c/day5.pt, runs/d/day5.pt$"):
        checkpoint.find("day5.pt")


def test_a_run_folder_is_answered_with_its_last_day():
    Path("run").mkdir()
    for day in range(1, 11):
        Path(f"run/day{day}.pt").touch()
    with pytest.raises(UserError, match="such as run/day10.pt"):
        checkpoint.find("run")


def test_every_task_is_checked_before_any_is_trained(tune, glue):
    shutil.copytree(glue, "glue")
    Path("glue/RTE/dev.tsv").unlink()
    with pytest.raises(UserError, match="no dev file for rte"):
        tune("--task glue --data glue")
    assert not Path("out").exists()


def test_without_the_hub_the_option_is_named(checkpoints):
    offline = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "HF_HUB_CACHE": "cache"}
    done = script(ROOT / "finetune.py", "--task mnli --ckpt", checkpoints["mlm"], **offline)
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1 and "--data" in done.stderr


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_bad_checkpoints_are_refused(tune, pets, checkpoints):
    good, whole = load(checkpoints["mlm"]), checkpoints["mlm"].read_bytes()
    torch.save({**good, "extra": Payload()}, "object.pt")
    torch.save({**good, "format": 99}, "newer.pt")
    torch.save({**good, "model": {f"module.{name}": weight for name, weight in good["model"].items()}}, "prefixed.pt")
    torch.save(good["model"], "bare.pt")
    Path("cut.pt").write_bytes(whole[: len(whole) // 2])
    Path("flipped.pt").write_bytes(whole[: len(whole) // 2] + b"flipped!" + whole[len(whole) // 2 + 8 :])
    for name, message in {
        "object": "Python objects",
        "newer": "format 99, newer",
        "prefixed": "lacks the weight encoder.tokens.weight",
        "bare": "not written by plainbert",
        "cut": "truncated",
        "flipped": "checksum",
    }.items():
        with pytest.raises(UserError, match=message):
            tune(f"--task custom --data pets --ckpt {name}.pt")
    assert not Path("ran").exists()
    with pytest.raises(UserError, match="no such head"):
        tune("--task custom --data pets --eval-only")


def test_the_demo_runs_outside_runs(capsys, monkeypatch):
    monkeypatch.setattr(finetune, "main", lambda flags, main=finetune.main: main([*flags, "--max-train", "64"]))
    run(demo.main, "--steps 5")
    assert "derived by rule" in capsys.readouterr().out and os.listdir() == ["demo"]
    assert results.merge(Path("demo/pretrained"), finetune.GLUE)["tasks"]["custom"]["dev_rows"] == 400


@pytest.mark.parametrize("flags", ["", "--freeze-embeddings"])
def test_frozen_embeddings_stay_as_pretrained_and_nothing_else_does(tune, pets, checkpoints, flags):
    tune(f"--task custom --data pets --seeds 1 --epochs 1 --save-best {flags}")
    before, after = load(checkpoints["mlm"])["model"], load(next(Path("out").rglob("best.pt")))["model"]
    unchanged = [name for name in after if name.startswith("encoder.") and after[name].equal(before[name])]
    assert unchanged == (["encoder.tokens.weight"] if flags else [])
