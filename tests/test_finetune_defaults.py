"""Fine-tuning with no flags: when it stops, its learning rate, its lengths, and what its result says."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import CREATURES, ENDING, interrupt, load, only, read_json, read_jsonl, run, squad_file

import finetune
import train
from extras import checkpoints as models
from extras.finetuning import command as fine_tuning
from extras.finetuning import kinds, seeds
from model import Config
from support import cli, defaults
from support.cli import UserError
from tools import export


def job_for(source, flags):
    (job,) = fine_tuning.read_jobs(cli.parse(fine_tuning.Settings, "", f"--ckpt any {flags}".split()), source)
    return fine_tuning.with_fitted_defaults(finetune.with_features(job))


def as_published(checkpoints, size):
    """The tokenizer of a test's checkpoint, with the defaults of a published model of that size."""
    source = models.read(checkpoints["mlm"])
    stored = defaults.of_published(Config.of_size(size, 9), pooling=None)
    return replace(source, defaults=stored)


# Early stopping.


@pytest.fixture
def history(tune, pets, monkeypatch):
    """The dev scores that are taken, if the model's are the given ones and then the last of them for ever."""

    def history(scores, flags="", task="--task custom --data pets"):
        loop, left = finetune.loop, list(scores)

        def scripted(network, job, seed, dev_score, *rest):
            return loop(network, job, seed, lambda: left.pop(0) if len(left) > 1 else left[0], *rest)

        monkeypatch.setattr(finetune, "loop", scripted)
        monkeypatch.setattr(finetune, "train_step", lambda *arguments: None)
        (job,) = tune(task, "--epochs 33 --eval-every 1", flags)["tasks"].values()
        (one,) = job["runs"]
        return [score for _, score in one["history"]]

    return history


def test_early_stopping_counts_after_warm_up_and_says_when_and_why(history, capsys):
    assert len(history([90, 80], "--patience 5")) == 6 + 5  # warm-up is 6 of 99 steps
    assert (
        "stopped early at step 11 of 99, as its last 5 dev scores were below its best, 90.00" in capsys.readouterr().out
    )


def test_early_stopping_waits_out_an_opening_plateau_and_a_lucky_score_on_it(history):
    scores = history([30] * 10 + [50] + [30] * 40 + [95, 90], "--patience 5")  # the majority class has about 40
    assert max(scores) == 95 and len(scores) == 52 + 5


@pytest.mark.parametrize(("scores", "flags"), [([30], ""), ([90], "--patience 5"), ([90, 80], "--no-early-stop")])
def test_no_stop_comes_from_a_model_that_never_learns_or_from_ties_or_when_it_is_off(history, capsys, scores, flags):
    assert len(history(scores, flags)) == 99 and "stopped early" not in capsys.readouterr().out


@pytest.mark.parametrize("door", ["", "--save-best"])
def test_the_papers_model_stops_by_the_papers_rule_however_weak_it_is(history, glue, papers_model, door):
    assert (
        len(history([31, 30], f"--ckpt {papers_model} {door}", f"--task rte --data {glue}")) == 2 + 5
    )  # after warm-up


def test_any_other_model_on_the_papers_task_waits_until_it_has_learnt(history, glue):
    assert len(history([31, 30], task=f"--task rte --data {glue}")) == 33


def test_beyond_the_paper_the_patience_is_a_quarter_of_the_steps(history):
    assert len(history([0] * 9 + [90, 80])) == 10 + 25


def test_a_rare_class_is_learnt_with_no_flags(checkpoints):
    rng = random.Random(0)
    rows = [("owl", "rare") if n % 17 == 0 else ("cat", "usual") for n in range(400)]
    lines = [
        f"{n} the {word} saw {rng.choice(['dog', 'hen', 'fox'])},{label}\n" for n, (word, label) in enumerate(rows)
    ]
    Path("rare.csv").write_text("text,label\n" + "".join(lines))
    run(finetune.main, "--task custom --data rare.csv --seeds 1 --out out --ckpt", checkpoints["mlm"])
    assert read_json("out/results.json")["tasks"]["custom"]["mean"] == 100


# The learning rate.


@pytest.mark.parametrize("size", ["small", "medium", "base"])
@pytest.mark.parametrize(("task", "expected"), [("mnli", (20, 32, 128)), ("squad", (10, 16, 384))])
def test_the_papers_models_on_the_papers_tasks_follow_table_2(checkpoints, glue, size, task, expected):
    ours = defaults.of_pretrained(Config.of_size(size, 9), 512)
    published = as_published(checkpoints, size)
    for source in (published, replace(published, defaults=ours)):
        settings = job_for(source, f"--task {task} --data {glue}").settings
        assert (settings.epochs, settings.batch_size, settings.max_length) == expected
        assert (settings.lr, settings.patience, settings.dropout, settings.pooling) == (3e-5, 5, 0.1, "cls")


@pytest.mark.parametrize(
    ("size", "steps", "lr"),
    [("tiny", 2000, 3e-4), ("tiny", 500, 6e-4), ("tiny", 20, 1.2e-3), ("tiny", 50_000, 1.5e-4), ("base", 2000, 3e-5)],
)
def test_elsewhere_the_rate_follows_the_width_and_the_number_of_steps(checkpoints, pets, size, steps, lr):
    flags = f"--task custom --data pets --batch-size 96 --epochs {steps}"
    assert job_for(as_published(checkpoints, size), flags).settings.lr == lr
    assert job_for(as_published(checkpoints, size), f"{flags} --lr 0.5").settings.lr == 0.5


def test_of_several_rates_the_best_on_a_slice_of_train_serves_all_seeds(tune, pets, monkeypatch, capsys):
    rows = [f"the {pet} saw the {CREATURES[3 + n // 32]}  {n},{pet}\n" for n, pet in enumerate(CREATURES[:3] * 32)]
    Path("pets/train.csv").write_text("text,label\n" + "".join(rows))
    trained, build = [], seeds.build
    monkeypatch.setattr(seeds, "build", lambda job: trained.append(job) or build(job))
    flags = "--task custom --data pets --epochs 30 --lr 1e-9 3e-3 1e30"
    job = tune(flags, "--seeds 3 4")["tasks"]["custom"]
    assert job["settings"]["lr"] == 3e-3 and job["mean"] == 100
    assert "chose --lr 0.003" in (printed := capsys.readouterr().out) and "1e+30: diverged" in printed

    *trials, first, second = trained
    assert [one.settings.lr for one in trials] == [1e-9, 3e-3, 1e30]
    for train_slice, dev_slice in ((set(one.examples["train"]), set(one.examples["dev"])) for one in trials):
        assert train_slice | dev_slice == set(first.examples["train"]) and not train_slice & dev_slice
    assert sum(finetune.step_counts(one)[0] for one in trials) <= 2.5 * finetune.step_counts(first)[0]

    trained.clear()
    assert len(tune(flags, "--seeds 5")["tasks"]["custom"]["runs"]) == 3
    assert [one.settings.lr for one in trained] == [1e30, 3e-3]  # only what diverged is tried again


def test_a_stopped_search_goes_on_inside_its_trial(tune, pets, monkeypatch):
    taken, step = [], finetune.train_step

    def stopping(*arguments):
        step(*arguments)
        taken.append(None)
        if len(taken) == 8:
            interrupt(None)

    monkeypatch.setattr(finetune, "train_step", stopping)
    flags = "--task custom --data pets --epochs 2 --lr 1e-3 1e-2"
    with pytest.raises(UserError, match="the same command resumes"):
        tune(flags)
    tune(flags)
    assert len(taken) == 3 * 6


def test_several_rates_are_refused_where_every_row_is_reported(tune, pets):
    with pytest.raises(UserError, match="none to choose among"):
        tune("--task custom --data pets/train.csv --folds 2 --lr 1e-3 1e-2")


# Lengths.


def write_long_texts(words):
    Path("long.tsv").write_text("text\tlabel\n" + "".join(f"{n} {'cat ' * words}\t{'ab'[n % 2]}\n" for n in range(20)))


def test_your_own_texts_are_covered_as_far_as_the_model_can_and_the_rest_is_counted(checkpoints, tune, capsys):
    write_long_texts(300)
    job = job_for(as_published(checkpoints, "tiny"), "--task custom --data long.tsv")
    assert all(len(feature.ids) > 300 and not feature.is_cut for feature in job.features["train"])
    tune("--task custom --data long.tsv")
    assert "train: 18 examples; 18 cut at 32 tokens (the most that the model was trained on)" in capsys.readouterr().out


def test_very_long_texts_get_smaller_batches(checkpoints):
    write_long_texts(2040)
    source = as_published(checkpoints, "tiny")
    long = {"config": replace(source.config, positions=8194), "defaults": source.defaults._replace(length=8192)}
    assert job_for(replace(source, **long), "--task custom --data long.tsv").settings.batch_size in (7, 8)


def test_no_default_goes_past_the_positions_that_pretraining_trained(checkpoints, glue, pretrain, capsys):
    source = models.read(checkpoints["mlm"])
    for task in ("squad", "mnli"):
        assert job_for(source, f"--task {task} --data {glue}").settings.max_length == 32
    assert job_for(source, f"--task squad --data {glue} --max-length 384").settings.max_length == 384
    assert "goes past the 32 positions" in capsys.readouterr().err
    short_documents = models.read(pretrain("run", "--steps 1 --days 1 --seq-len 512") / "day1.pt")
    assert 64 < short_documents.defaults.length < 128


def test_a_published_classifier_is_scored_at_its_own_length(checkpoints, glue):
    flags = f"--task rte --data {glue} --eval-only"
    assert job_for(as_published(checkpoints, "base"), flags).settings.max_length == 512


def test_answers_over_30_tokens_are_predicted_whole_also_by_the_saved_model(tune):
    rng, answer = random.Random(0), "owl " + " ".join(["the cat"] * 20) + " bee"
    Path("qa").mkdir()
    for split, count in {"train": 32, "dev": 4}.items():
        contexts = [f"{' '.join(['dog'] * rng.randint(1, 9))} {answer} hen{ENDING[split]}" for _ in range(count)]
        questions = [(f"q{n}", "what?", text, answer, text.index("owl")) for n, text in enumerate(contexts)]
        Path(f"qa/{split}.json").write_text(squad_file(questions))
    job = tune("--task squad --data qa --max-length 96 --epochs 20 --lr 1e-2 --save-best")["tasks"]["squad"]
    assert job["runs"][0]["scores"]["exact_match"] == 100
    run(export.main, only("out/*/*/*/best.pt"), "exported")
    assert models.load("exported").head.max_answer == job["settings"]["longest answer"] > 42


# The result.


def test_a_model_that_is_no_better_than_the_majority_class_is_called_that(tune, pets, capsys):
    tune("--task custom --data pets --lr 1e-9")
    assert "custom: the model is no better than the majority class" in capsys.readouterr().out
    Path("pets/test.csv").unlink()
    tune("--task custom --data pets --lr 3e-3 --epochs 20")
    assert "better than" not in capsys.readouterr().out


def test_the_test_score_of_your_own_task_comes_first(tune, pets, capsys):
    Path("pets/test.csv").write_text("text,label\n" + "the cat saw the fox!,Dog\nthe dog saw the fox!,Cat\n" * 3)
    job = tune("--task custom --data pets --lr 3e-3 --epochs 20")["tasks"]["custom"]
    (line,) = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("custom  ")]
    assert line[1:5] == ["test", "accuracy", "0.00", "50.00"] and (job["test_mean"], job["mean"]) == (0, 100)


@pytest.mark.parametrize(
    ("kind", "train_labels", "dev_labels", "name", "score"),
    [
        ("class", ["a", "b", "a", "b"], ["a", "b", "b", "b"], "the majority class", 75),
        ("score", [1, 2, 3, 4], [1, 2, 3, 4], "the mean", 0),
        ("labels", [["a"], ["b"], ["a"], ["b"]], [["a"], ["a"], ["a", "b"], ["b"]], "the most frequent label", 200 / 3),
        ("tags", ["X Y", "X Y", "X Z", "Y Y"], ["X Y", "X Z", "Y Y", "X Y"], "each word's most frequent tag", 75),
    ],
)
def test_the_trivial_predictor_of_each_kind(tune, kind, train_labels, dev_labels, name, score):
    Path("task").mkdir()
    for split, labels in {"train": train_labels, "dev": dev_labels}.items():
        rows = [{"text": f"cat {split}{n}", "label": label} for n, label in enumerate(labels)]
        Path(f"task/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    trivial = tune("--task custom --data task --kind", kind)["tasks"]["custom"]["trivial"]["dev"]
    assert (trivial["name"], trivial["score"]) == (name, pytest.approx(score))


def test_a_trivial_tagger_has_not_seen_the_fold_that_it_is_scored_on(tune):
    rows = [{"tokens": [f"word{n}"], "tags": ["XY"[n % 2]]} for n in range(20)]
    Path("all.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert tune("--task custom --data all.jsonl --folds 2")["tasks"]["custom"]["trivial"]["dev"]["score"] <= 50


def test_a_glue_average_is_over_like_settings_only(tune, glue, capsys):
    assert "glue_average" in tune("--task glue --max-train 8 --data", glue)
    assert "glue_average" not in tune("--task rte --max-train 4 --lr 1e-9 --data", glue)
    assert "no GLUE average" in (printed := capsys.readouterr().out) and "rte has --lr 1e-09" in printed


def test_many_labels_cost_no_more_than_the_labels_that_rows_have(checkpoints):
    rows = [{"text": f"cat {n}", "label": [f"l{n}", f"l{n + 1}"][: 1 + n % 2]} for n in range(3000)]
    for split in ("train", "dev"):
        Path(f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job = job_for(models.read(checkpoints["mlm"]), "--task custom --data .")
    assert len(job.task.classes) > 2500 and {len(feature.target) for feature in job.features["train"]} == {2}
    logits, targets = torch.randn(2, 3), torch.tensor([[0, 2], [1, 3]])
    expected = torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.tensor([[1.0, 0, 1], [0, 1, 0]]))
    assert kinds.Labels("abc", []).loss(logits, targets, None) == expected


# What a checkpoint stores for what follows it.


def test_a_fast_models_defaults_pass_through_best_pt_export_and_init(pretrain, tune, pets):
    first = pretrain("run", "--objective mlm+repeated --recipe fast --lr 5e-3 --steps 1 --days 1") / "day1.pt"
    stored = models.read(first).defaults
    assert (stored.lr, stored.dropout, stored.pooling, stored.length) == (1.5e-3, 0, "mean", 32)
    tune("--task custom --data pets --save-best --ckpt", first)
    run(export.main, only("out/*/*/*/best.pt"), "exported")
    later = pretrain("later", "--init exported --steps 1 --days 1 --seq-len 16") / "day1.pt"
    for name in (only("out/*/*/*/best.pt"), "exported", later):
        assert models.load(str(name)).defaults == stored


def test_a_published_model_keeps_its_rate_its_dropout_and_its_objective_through_every_init(checkpoints, corpus):
    run(export.main, checkpoints["mlm"], "model")
    config = {key: value for key, value in read_json("model/config.json").items() if key != "plainbert"}
    Path("model/config.json").write_text(json.dumps(config | {"hidden_dropout_prob": 0.2}))
    for start, out in [("model", "first"), ("first/day1.pt", "second")]:
        flags = f"--init {start} --recipe fast --seq-len 16 --batch-size 4 --steps 1 --days 1 --out {out} --data"
        run(train.main, flags, corpus)
        settings = load(f"{out}/day1.pt")["settings"]
        assert (settings["lr"], settings["dropout"], settings["objective"]) == (9e-4, 0.2, "mlm")
    assert models.read(Path("second/day1.pt")).defaults.length == 512


def test_beyond_the_paper_sts_b_is_learnt_in_deviations_from_its_mean(checkpoints, glue):
    targets = {}
    for size in ("tiny", "base"):
        job = job_for(as_published(checkpoints, size), f"--task stsb --data {glue}")
        targets[size] = torch.tensor([feature.target for feature in job.features["train"]])
    assert targets["base"].unique().tolist() == pytest.approx([0.4, 4.5])
    assert [targets["tiny"].mean(), targets["tiny"].std(correction=0)] == pytest.approx([0, 1], abs=1e-6)


def test_sts_b_is_predicted_on_its_own_scale_also_from_best_pt(tune, glue):
    def predicted(folder):
        return [line["prediction"] for line in read_jsonl(only(f"{folder}/stsb/*/seed1/dev.jsonl"))]

    tune("--task stsb --save-best --data", glue)
    first = predicted("out")
    assert all(1 < score < 4 for score in first)  # it has hardly learnt, and so gives about the mean
    run(finetune.main, "--task stsb --eval-only --out again --ckpt", only("out/*/*/*/best.pt"), "--data", glue)
    tune("--task stsb --save-best --predict --data", glue)
    assert predicted("again") == pytest.approx(first, abs=1e-4) and predicted("out") == first
