"""Which arm is best in a column, which are not significantly different from it, and why to doubt that."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from extras.systems import parts
from support import identity, run_folder
from support.budget import LIMITS
from tools.compare import evidence
from tools.compare.evidence import Lead, lead
from tools.compare.study import Arm, scores
from tools.probe import PROBES

Columns = dict[str, list[str]]  # a heading, and the tasks that it averages
BEST = "*"
NOT_SIGNIFICANT = "~"
DIFFERENT_DATA = "The rows were scored on different data, so they are not comparable, and have separate columns."
CLEARLY_BEST = "Every other row is clearly behind it."
STEADY = 1.2  # the most that speed may differ within a run, or between an arm's seeds, without a caution


class Standing(NamedTuple):
    """Of the arms of one size and the baselines, in one column."""

    top: Arm
    score: float
    leads: list[tuple[Arm, Lead]]  # of `top` over each other arm, the closest first
    over_majority: Lead | None

    @property
    def has_a_best(self) -> bool:
        return self.over_majority is None or self.over_majority.points > 1e-9

    def mark(self, arm: Arm) -> str:
        if not self.leads or not self.has_a_best:
            return ""
        behind = next((gap for other, gap in self.leads if other is arm), None)
        if behind is None or behind.points < 1e-9:
            return BEST
        return "" if behind.is_clear else NOT_SIGNIFICANT


def ranked(arms: Sequence[Arm], tasks: Sequence[str]) -> list[tuple[Arm, np.ndarray]]:
    """The arms that have a score, each with its replicates, the highest first."""
    scored = [(arm, own) for arm in arms if len(own := evidence.replicates(arm, tasks))]
    return sorted(scored, key=lambda pair: -pair[1][:, 0].mean())


def standing(arms: Sequence[Arm], size: str, tasks: Sequence[str], with_baselines: bool = True) -> Standing | None:
    """The baselines, whose size is "other", stand beside the arms of every size."""
    sizes = [size, "other"] if with_baselines else [size]
    rivals = ranked([arm for arm in arms if size == "other" or arm.size in sizes], tasks)
    if not rivals:
        return None
    (top, own), *others = rivals
    column = evidence.column(arms, tasks)
    leads = [(arm, lead(own, theirs, column)) for arm, theirs in others]
    majority = evidence.majority(top.jobs, tasks)
    over_majority = None if majority is None else lead(own, majority[None], column)
    return Standing(top, float(own[:, 0].mean()), leads, over_majority)


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def named(arm: Arm) -> str:
    return f"`` {arm.name} ``" if "`" in arm.name else f"`{arm.name}`"


def judgement(found: Standing) -> str:
    top = named(found.top)
    if found.over_majority and not found.has_a_best:
        majority = found.score - found.over_majority.points
        return f"no row beats the majority class, which scores {majority:z.1f}, so none is best."
    if not found.leads:
        sentences = [f"{top} is the only row, with {found.score:.1f}."]
    else:
        second, (points, margin) = found.leads[0]
        close = [named(arm) for arm, gap in found.leads if not gap.is_clear]
        sentences = [
            f"{top} {'scores highest' if close else 'is best'} with {found.score:.1f}, {points:.1f} points ahead of "
            f"{named(second)} (95% interval {points - margin:z.1f} to {points + margin:.1f}).",
            f"It is not significantly different from {listed(close)}." if close else CLEARLY_BEST,
        ]
    if found.over_majority and not found.over_majority.is_clear:
        sentences.append("It is not clearly above the majority class.")
    return " ".join(sentences)


def write(arms: Sequence[Arm], headlines: Columns) -> str:
    """A line for each size and headline, and then what the intervals leave out."""
    sizes = list(dict.fromkeys(arm.size for arm in arms if arm.runs)) or ["other"]
    jobs = [job for arm in arms for by_task in arm.jobs for job in by_task.values()]
    lines = []
    if mixed := sorted({job["task"] for job in jobs if job.get("has other data")}):
        lines.append(f"- **No verdict for {listed(mixed)}.** {DIFFERENT_DATA} Score them all with one command.")
    for size in sizes:
        for heading, tasks in headlines.items():
            if found := standing(arms, size, tasks):
                subject = f"{heading}, size {size}" if len(sizes) > 1 else heading
                lines.append(f"- **{subject}:** {judgement(found)}")
                hides_ours = found.top.size == "other" and sum(bool(arm.runs) for arm, _ in found.leads) > 1
                if hides_ours and (ours := standing(arms, size, tasks, with_baselines=False)):
                    lines.append(f"  Without the baselines, {judgement(ours)}")
    if not lines:
        return "Nothing has been scored yet: add --tasks or --probe."
    return "\n\n".join(filter(None, ["\n".join(lines), left_out(arms, headlines)]))


def left_out(arms: Sequence[Arm], headlines: Columns) -> str:
    sentences = []
    pretrained = [arm for arm in arms if arm.runs]
    lone = [arm for arm in pretrained if any(scoring_runs(arm, tasks) == 1 for tasks in headlines.values())]
    if lone:
        which = "Each row has" if len(lone) == len(pretrained) else f"{listed([named(arm) for arm in lone])}: there is"
        sentences.append(
            f"{which} one pretraining seed, so the intervals leave out the luck of pretraining, and another seed "
            "may change the order. Add `--pretrain-seeds 1 2 3`."
        )
    runs = [run for arm in arms for jobs in arm.jobs for job in jobs.values() for run in job["runs"]]
    if any(run.get("lacks predictions") for run in runs):
        sentences.append("Some scores have no `dev.jsonl`, so their intervals leave out the luck of the dev examples.")
    return " ".join(sentences)


def scoring_runs(arm: Arm, tasks: Sequence[str]) -> int:
    return sum(bool(scores([jobs], tasks)) for jobs in arm.jobs)


# Why arms may not be comparable: with each other, with published scores, or with today's code.


def other_code(arms: Sequence[Arm]) -> list[str]:
    """Which arms came from other code than is here now, and how to redo them."""
    runs = [(arm, run) for arm in arms for run in arm.runs]
    pretrained = [(arm, run.folder) for arm, run in runs if run.is_from_other_code]
    scored = []
    for arm in arms:
        for jobs in [*arm.jobs, *(day.jobs for run in arm.runs for day in run.days.values())]:
            for job in jobs.values():
                todays = identity.code_of("probe" if job["task"] in PROBES else "fine-tuning")
                is_redone_with_its_run = any(folder in job["path"].parents for _, folder in pretrained)
                if not is_redone_with_its_run and any(one["code"] != todays for one in job["runs"]):
                    scored.append((arm, job["path"]))

    found = []
    for what, cases in {"pretrained": pretrained, "fine-tuned or probed": scored}.items():
        if cases:
            names = listed(list(dict.fromkeys(named(arm) for arm, _ in cases)))
            paths = ", ".join(dict.fromkeys(str(path) for _, path in cases))
            found.append(
                f"**Old scores:** {names} came from other code than is here now, when {what}. To redo them, use "
                f"another `--out`, or move these out of the study and repeat its command: {paths}"
            )
    for objective in dict.fromkeys(run.objective for _, run in runs if run.is_from_other_code is None):
        found.append(f"The file of `{objective}` was not found from here, so it may have changed since it was trained.")
    return found


def is_capped(job: dict[str, Any]) -> bool:
    return job["train_rows"] == job["settings"]["max_train"] or job["dev_rows"] == job["settings"]["max_eval"]


def cautions(arms: Sequence[Arm]) -> list[str]:
    runs = [run for arm in arms for run in arm.runs]
    records = [record for run in runs for record in run.records]
    everything = [job for arm in arms for by_task in arm.jobs for job in by_task.values()]
    jobs = [job for job in everything if job["task"] not in PROBES]
    budget = ["days", *LIMITS]
    codes = [(run.settings["recipe"], code) for run in runs if not parts.files(run.objective) for code in run.codes]
    edits = [json.dumps(identity.edits(code)) for _, code in codes]
    recipes = {recipe for recipe, _ in codes}  # each has a version of its own
    by_recipe = [[json.dumps(code) for own, code in codes if own == recipe] for recipe in recipes]
    kinds = {
        "code": max([edits, *by_recipe], key=lambda values: len(set(values))),
        "corpora": [record["inputs"][run_folder.CORPUS] for record in records],
        "hardware": [record["hardware"] for record in records],
        "pooling": [job["model"]["pooling"] for job in jobs],
        "the probes' data": [job["data"] for job in everything if job["task"] in PROBES],
    }
    for size in dict.fromkeys(arm.size for arm in arms):
        own = [run.settings for run in runs if run.settings["size"] == size]
        kinds[f"budgets at size {size}"] = [json.dumps([settings[key] for key in budget]) for settings in own]
    for task in dict.fromkeys(job["task"] for job in jobs):
        same_task = [job for job in jobs if job["task"] == task]
        by_arm = [[own[task].get("search") for own in arm.jobs if task in own] for arm in arms]
        is_searched = all(any(searches) for searches in by_arm if searches)  # then each has its own best rate
        alike = [(job["settings"] | ({"lr": None} if is_searched else {}), job["data"]) for job in same_task]
        kinds[f"fine-tuning settings or data for {task}"] = [json.dumps(one, sort_keys=True) for one in alike]
    found = [f"Not comparable: the rows differ in {kind}." for kind, values in kinds.items() if len(set(values)) > 1]

    if capped := sorted({job["task"] for job in jobs if is_capped(job)}):
        found.append(f"Not comparable with published scores: the data of {', '.join(capped)} was capped.")
    if any(run.config["rehearsal"] for run in runs):
        found.append("Some runs are rehearsals on the built-in sample.")
    if len({run.ended_by for run in runs}) > 1:
        found.append("Different limits ended the runs, so they had neither equal time nor equal steps.")
    advice = "Equal time is then unequal compute, unless the runs took short turns (`--turns`)."
    if (drift := max((run.drift for run in runs if run.ended_by == "time"), default=1)) > STEADY:
        found.append(f"The machine was not steady: one run went {drift:.1f} times as fast at one time. {advice}")
    for arm in arms:
        steps = [run.final.reached.step for run in arm.runs if run.ended_by == "time"]
        if steps and max(steps) > STEADY * min(steps):
            found.append(f"In equal time, {named(arm)} took from {min(steps):,} to {max(steps):,} steps. {advice}")
    if any(len(scores(arm.jobs, [task])) == 1 for arm in arms for task in {job["task"] for job in jobs}):
        found.append("Some scores rest on one fine-tuning seed, so their spread is unknown.")
    if any(run.settings.get("continue_from") for run in runs):
        found.append("For a continued run, steps, tokens and time are those of its extra budget alone.")
    return found
