"""Which arm is best in a column, which are not significantly different from it, and why to doubt that."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from extras.pretraining.lengths import is_short
from finetune import TASKS
from support import identity
from support.cli import flag
from support.files import Record
from tools.compare import evidence
from tools.compare.evidence import Lead, lead
from tools.compare.rows import BASELINE
from tools.compare.runs import Run
from tools.compare.study import Arm, Column, Columns, Comparison, Study, metric_of

BEST = "*"
NOT_SIGNIFICANT = "~"
STEADY = 1.2  # the most that speed may differ within a run, or between an arm's seeds, without a caution


class Standing(NamedTuple):
    """Of some arms of a comparison, in one column."""

    top: Arm
    score: float
    leads: dict[Arm, Lead]  # of `top` over each other arm, the closest first
    trivial: str
    over_trivial: Lead | None

    @property
    def has_a_best(self) -> bool:
        return self.over_trivial is None or self.over_trivial.points > 1e-9

    def mark(self, arm: Arm) -> str:
        if not self.leads or not self.has_a_best:
            return ""
        if arm is self.top or self.leads[arm].points < 1e-9:
            return BEST
        return "" if self.leads[arm].is_clear else NOT_SIGNIFICANT


def standing(comparison: Comparison, column: Column, sizes: Iterable[str]) -> Standing | None:
    ranked = comparison.ranked(column)
    rivals = [arm for arm in ranked if arm.size in sizes]
    if not rivals:
        return None
    top, *others = rivals
    leads = {arm: lead(ranked[top], ranked[arm], ranked.values()) for arm in others}
    trivial, floor = next(iter(comparison.floors(column).items()), ("", 0))
    over_trivial = lead(ranked[top], evidence.replicate(floor, None)[None], ranked.values()) if trivial else None
    return Standing(top, float(ranked[top][:, 0].mean()), leads, trivial, over_trivial)


def in_words(names: Iterable[str]) -> str:
    """a, b and c."""
    *first, last = dict.fromkeys(names)
    return " and ".join(filter(None, [", ".join(first), last]))


def named(arm: Arm) -> str:
    return f"`` {arm.name} ``" if "`" in arm.name else f"`{arm.name}`"


def judgement(found: Standing, placed_later: Collection[Arm] = ()) -> str:
    """It places every other arm that has a score."""
    top = named(found.top)
    scores = {arm: f"{named(arm)} {found.score - gap.points:z.1f}" for arm, gap in found.leads.items()}
    if found.over_trivial and not found.has_a_best:
        floor = found.score - found.over_trivial.points
        every = ", ".join([f"{top} {found.score:z.1f}", *scores.values()])
        return f"no arm beats {found.trivial}, which scores {floor:z.1f}, so none is best: {every}."
    if not found.leads:
        sentences = [f"{top} is the only arm, with {found.score:.1f}."]
    else:
        second, (points, margin) = next(iter(found.leads.items()))
        close = [scores[arm] for arm, gap in found.leads.items() if not gap.is_clear]
        behind = [scores[arm] for arm, gap in found.leads.items() if gap.is_clear and arm not in placed_later]
        sentences = [
            f"{top} {'scores highest' if close else 'is best'} with {found.score:.1f}, {points:.1f} points ahead of "
            f"{named(second)} (95% interval {points - margin:z.1f} to {points + margin:.1f})."
        ]
        if close:
            sentences.append(f"Not significantly different: {', '.join(close)}.")
        if behind:
            sentences.append(f"Clearly behind: {', '.join(behind)}.")
    if found.over_trivial and not found.over_trivial.is_clear:
        sentences.append(f"{top} is not clearly above {found.trivial}.")
    return " ".join(sentences)


def verdicts(headlines: Columns, comparisons: Sequence[Comparison]) -> Iterator[str]:
    """A line for each headline, comparison and size. The baselines stand beside the arms of every size."""
    for (heading, column), comparison in itertools.product(headlines.items(), comparisons):
        sizes = list(dict.fromkeys(arm.size for arm in comparison.arms if arm.runs)) or [BASELINE]
        for size in sizes:
            if found := standing(comparison, column, [size, BASELINE]):
                subject = [f"{heading} ({metric_of(column)})", comparison.title, f"size {size}" if sizes[1:] else ""]
                hides_ours = found.top.size == BASELINE and sum(bool(arm.runs) for arm in found.leads) > 1
                ours = standing(comparison, column, [size]) if hides_ours else None
                placed_later = [ours.top, *ours.leads] if ours else []
                yield f"- **{', '.join(filter(None, subject))}:** {judgement(found, placed_later)}"
                if ours:
                    yield f"  Without the baselines, {judgement(ours)}"


# Reasons for doubt.


def cautions(study: Study) -> Iterator[str]:
    """On the scores."""
    rows = [row for arm in study.arms for row in arm.rows if not row.day]
    tuned = [row for row in rows if row.lr]
    scored = [(arm, arm.by_seed(column)) for arm in study.arms for column in study.headlines.values()]
    if lone := [
        named(arm) for arm, seeds in scored if arm.runs and len({one[0].pretraining_seed for one in seeds}) == 1
    ]:
        yield (
            f"There is one pretraining seed of {in_words(lone)}, so the intervals leave out the luck of pretraining, "
            "and another seed may change the order. Add `--pretrain-seeds 1 2 3`."
        )
    if any(len(seeds) == 1 and seeds[0][0].lr for _, seeds in scored):
        yield "Some scores rest on one fine-tuning seed, so their spread is unknown."
    if any(row.swings is None for row in rows):
        yield "Some scores' predictions are gone, so their intervals leave out the luck of the scored examples."
    searched = {row.scoring for row in tuned if row.job.search}
    with_typed_lr = [row.scoring for row in tuned if "lr" in row.job.stored.get("typed", ())]
    if fixed := [scoring.task for scoring in with_typed_lr if scoring not in searched]:
        yield (
            f"On {in_words(fixed)} the fine-tuning's learning rate was fixed, and not tuned. It may suit some arms "
            "better than others, which can decide the verdict. Leave `--lr` out, or give `--finetune-lrs`."
        )
    for name in ("pooling", "dropout", "max_length"):
        values = {(row.scoring, (row.job.stored["model"] | row.job.stored["settings"])[name]) for row in tuned}
        if len(values) > len({row.scoring for row in tuned}):
            yield f"The arms were fine-tuned with their own defaults for `{flag(name)}`, which differ."
    if capped := [row.scoring.task for row in tuned if row.scoring.task in TASKS and is_capped(row.job.stored)]:
        yield f"Not comparable with published scores: the data of {in_words(capped)} was capped."


def cautions_on_runs(study: Study) -> Iterator[str]:
    runs = [run for arm in study.arms for run in arm.runs]
    if any(run.config["rehearsal"] for run in runs):
        yield "Some runs are rehearsals on the built-in sample."
    if any(run.settings["continue_from"] for run in runs):
        yield "For a continued run, steps, tokens and time are those of its extra budget alone."
    if any(len({run.ended_by for arm in one.arms for run in arm.runs}) > 1 for one in study.comparisons):
        yield "Different limits ended the runs, so they had neither equal time nor equal steps."
    doubts = []
    if (drift := max((drift_of(run) for run in runs if run.ended_by == "time"), default=1)) > STEADY:
        doubts.append(f"a run's fastest fifth went {drift:.1f} times as fast as its slowest")
    for arm in study.arms:
        steps = [run.log[-1]["step"] for run in arm.runs if run.ended_by == "time"]
        if steps and max(steps) > STEADY * min(steps):
            doubts.append(f"{named(arm)} took from {min(steps):,} to {max(steps):,} steps")
    if doubts:
        yield (
            f"The machine's speed varied: {'; '.join(doubts)}. Equal time is then unequal compute. "
            "`--turns` spreads slow spells over all runs, and `--steps` does not depend on the clock."
        )


def is_capped(job: Record) -> bool:
    return job["train_rows"] == job["settings"]["max_train"] or job["dev_rows"] == job["settings"]["max_eval"]


def drift_of(run: Run) -> float:
    """Tokens a second in the fastest fifth of the run, over those in the slowest that has sequences of that length."""
    seconds = [line["seconds"] for line in run.log]
    places = np.unique(np.searchsorted(seconds, np.linspace(0, seconds[-1], 6)[1:]))
    marks = [dict.fromkeys(["step", "tokens", "seconds"], 0), *(run.log[place] for place in places)]
    speeds = defaultdict(list)
    for ends in itertools.pairwise(marks):
        first, last = ends
        phases = [is_short(run.settings["short_steps"], one["step"], one["seconds"] / seconds[-1]) for one in ends]
        speeds[tuple(phases)].append((last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"]))
    return max(max(own) / min(own) for own in speeds.values())


def old_scores(study: Study) -> Iterator[str]:
    """Which arms came from other code than is here now."""
    old = {}
    for arm in study.arms:
        for run in arm.runs:
            if run.own_files is None:
                yield f"The file of `{run.title}` was not found from here, so it may have changed since it was trained."
            elif run.code != identity.pretraining_code(run.settings["recipe"], run.own_files):
                old[str(run.folder)] = named(arm)
    if old:
        yield (
            f"**Old scores:** other code than is here now pretrained {in_words(old.values())}. "
            f"To leave them out or to have them redone, move these out of the study: {', '.join(old)}"
        )
    if mixed := [named(arm) for arm in study.arms if any(run.config.get("earlier_code") for run in arm.runs)]:
        yield f"`--allow-edits` let runs of {in_words(mixed)} count that began under other code. See their config.json."
    tuner, prober = identity.code_of("fine-tuning"), identity.code_of("probe")
    rows = [(arm, row) for arm in study.arms for row in arm.rows]
    if scored := [named(arm) for arm, row in rows if row.job.stored["code"] != (tuner if row.lr else prober)]:
        yield f"**Old scores:** other code than is here now fine-tuned or probed {in_words(scored)}."
