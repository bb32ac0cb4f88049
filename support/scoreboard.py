"""What finetune.py prints: what it read and chose, and last each task's score beside a trivial predictor's."""

import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from support import cli, results
from support.checkpoint import Checkpoint
from support.cli import Flags, note
from support.examples import Splits, repeats
from support.files import Record
from support.tokenizer import Tokenizer, check_known

HEADER = ["task", "score", "mean (std)", "trivial", "seeds", "train rows", "scored rows", "other scores"]


# Before the first seed.


def note_defaults(task: str, settings: Flags, flags: Flags, ckpt: Checkpoint) -> None:
    """Where the checkpoint has made the `settings` other than a user would expect from the command's `flags`."""
    short = {name: settings[name] for name in ("seeds", "epochs", "max_train", "max_eval") if name not in flags}
    if ckpt.rehearsal and short:
        note(f"this is a rehearsal checkpoint, so {task} runs with {cli.show_flags(short)}")
    length = settings["max_length"]
    if flags.get("max_length", length) > length:
        note(f"sequences are capped at the checkpoint's {length} positions, not {flags['max_length']}")
    if "max_length" in flags and length > ckpt.defaults.length and not settings["from_scratch"]:
        note(f"--max-length {length} goes past the {ckpt.defaults.length} positions that the model was trained on")


def show_examples(
    task: str,
    examples: Splits,
    features: Mapping[str, Sequence[Any]],
    ckpt: Checkpoint,
    length: int,
    further: Mapping[str, Mapping[str, int]] | None = None,
) -> None:
    """What was read, and what of it is lost; with any `further` counts by split. Mostly unknown text is refused."""
    unknown_id = Tokenizer(ckpt.tokenizer).unk_id
    remedy = "see --max-length" if length < ckpt.defaults.length else "the most that the model was trained on"
    for split in sorted(examples, key=lambda split: split != "train"):
        counts = dict(further[split] if further else {})
        counts["kept though they repeat another's text"] = repeats(examples[split])
        counts[f"cut at {length} tokens ({remedy})"] = sum(getattr(one, "is_cut", False) for one in features[split])
        counts["with text unknown to the tokenizer"] = sum(unknown_id in one.ids for one in features[split])
        print(f"{task}, {split}: {len(examples[split]):,} examples{cli.show_counts(counts)}")
        unknown = sum(one.ids.count(unknown_id) for one in features[split])
        tokens = sum(len(one.ids) - 2 for one in features[split])
        check_known(unknown, tokens, f"{task}'s {split} set", "choose a model that knows this script")


def show_settings(record: Record) -> None:
    settings = record["settings"] | record["model"]
    training = [] if settings["eval_only"] else ["lr", "epochs", "batch_size", "dropout", "patience"]
    shown = {name: settings[name] for name in [*training, "max_length", "pooling", "precision"]}
    print(f"{record['task']}: {cli.show_flags(shown)}")


# The closing table.


def show(out: Path, seeds_of: Mapping[Path, Collection[int]], glue: Collection[str]) -> None:
    """Of the jobs in these folders, each with the seeds that the command asked for."""
    jobs = [results.summarise(folder, seeds) for folder, seeds in seeds_of.items()]
    if not any(job["trivial"] for job in jobs):  # there are no labels, so only predictions were made
        return
    table = [HEADER, *map(line_of, jobs)]
    remarks = [remark for job in jobs for remark in [*about_seen_rows(job), doubt_about(job)] if remark]
    latest = results.merge(out, glue)["tasks"]
    if latest.keys() >= set(glue) and any(job["task"] in glue for job in jobs):
        seeds = set().union(*seeds_of.values())
        tasks = {task: results.summarise(out / latest[task]["folder"], seeds) for task in glue}
        if average := results.glue_average(tasks, glue):
            table.append(["GLUE", "average", with_deviation(average["mean"], average["std"]), "", "", "", "", ""])
        elif unlike := results.unlike(list(tasks.values())):
            remarks.append(f"There is no GLUE average, as the tasks' settings differ: {unlike}.")

    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print("", *("  ".join(map(str.ljust, line, widths)).rstrip() for line in table), "", sep="\n")
    if not jobs[0]["model"]["eval_only"]:
        print("Each seed counts with the weights that scored best on dev.")
    if names := dict.fromkeys(trivial["name"] for job in jobs for trivial in job["trivial"].values()):
        print(f"Trivial is the score of {' or of '.join(names)}.")
    has_more = any(len(latest[job["task"]]["runs"]) > len(job["runs"]) for job in jobs if job["task"] in latest)
    more = ", whose means also count the seeds of earlier commands" if has_more else ""
    print(f"All scores are in {out / 'results.json'}{more}.", *remarks, sep="\n")


def first_split(job: Record) -> str:
    """The paper reports dev scores. They flatter a model, so a test set of one's own comes first."""
    has_own_test = job["task"] in ("custom", "squad") and "test" in job["trivial"]
    return "test" if has_own_test and scores_of(job, "test")[job["metric"]] else "dev"


def scores_of(job: Record, split: str) -> dict[str, list[float]]:
    """By metric, those of the seeds that were scored on that split."""
    by_seed = [run["scores"] for run in job["runs"]]
    metrics = [*job["metrics"], job["metric"] + results.ALL_ROWS]
    names = {metric: results.score_name(split, metric) for metric in metrics}
    return {metric: [scores[name] for scores in by_seed if name in scores] for metric, name in names.items()}


def line_of(job: Record) -> list[str]:
    split = first_split(job)
    others = {f"{one}_{metric}": scores for one in job["trivial"] for metric, scores in scores_of(job, one).items()}
    ours = others.pop(f"{split}_{job['metric']}", [])
    if not job["model"]["eval_only"] and job["mean"] is not None:
        others[f"last dev_{job['metric']}"] = [run["last"] for run in job["runs"]]
    beside = ", ".join(show_beside(name, scores) for name, scores in others.items() if scores)
    if not ours:
        return [job["task"], "no new texts" if job["trivial"] else "no labels", "", "", "", "", "", beside]
    headline = with_deviation(statistics.fmean(ours), results.deviation(ours))
    trivial = job["trivial"][split]
    counts = [f"{count:,}" for count in (len(ours), job["train_rows"], trivial["rows"])]
    return [job["task"], f"{split} {job['metric']}", headline, f"{trivial['score']:.2f}", *counts, beside]


def about_seen_rows(job: Record) -> Iterator[str]:
    """For each split of one's own, which rows its score is over."""
    for split, seen in job["seen_rows"].items():
        if split not in job["trivial"]:
            continue
        title = f"{job['task']}, {split}"
        scores = scores_of(job, split)
        if not seen:
            yield f"{title}: no text is in training, so all rows are scored."
        elif scores[job["metric"]]:
            new = job["trivial"][split]["rows"]
            over_all = statistics.fmean(scores[job["metric"] + results.ALL_ROWS])
            yield (
                f"{title}: the score is over the {new:,} rows whose text is not in training. "
                f"Over all {new + seen:,} rows it is {over_all:.2f}."
            )
        else:
            yield f"{title}: all {seen:,} rows have a text that is in training, so they say nothing about new texts."


def doubt_about(job: Record) -> str | None:
    split = first_split(job)
    if not (scores := scores_of(job, split)[job["metric"]]):
        return None
    trivial = job["trivial"][split]
    lead = statistics.fmean(scores) - trivial["score"]
    if lead > trivial["margin"]:
        return None
    verdict = "no better" if lead < 1e-9 else "not clearly better"
    return f"{job['task']}: the model is {verdict} than {trivial['name']}, which scores {trivial['score']:.2f}."


def with_deviation(mean: float, deviation: float | None) -> str:
    return f"{mean:.2f}" if deviation is None else f"{mean:.2f} ({deviation:.2f})"


def show_beside(name: str, scores: Sequence[float]) -> str:
    mean = statistics.fmean(scores)
    return f"{name} {mean:.2g}" if 0 < abs(mean) < 0.1 else f"{name} {mean:.2f}"  # a mean error may be tiny
