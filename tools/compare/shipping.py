"""The commands that end a report: they fine-tune the study's best model once more, keep its weights and export them."""

import os
import shlex
import statistics
from pathlib import Path

import finetune
from support import identity, results
from support.cli import Flags, flag
from support.files import Record
from tools.compare.rows import Row
from tools.compare.study import Arm, Column, Study
from tools.compare.verdict import named, standing

IS_INSTALLED = (identity.ROOT / "__main__.py").exists()


def section(study: Study, out: Path) -> str:
    """For each fine-tuned headline. A study that only probed exports the encoder that is best at parts of speech."""
    parts = []
    for heading, column in study.leading.items():
        if column[0].task != "deprel" and (found := best_of(study, column)):
            arm, row = found
            terms = f" ({arm.terms})" if arm.terms else ""
            task = f", fine-tuned on {row.scoring.task}" if len(column) > 1 else ""
            parts.append(f"For {heading}, that is {named(arm)}{terms}{task}. {instructions(arm, row, out)}")
    return "\n\n".join(["## Ship the best", *parts]) if parts else ""


def best_of(study: Study, column: Column) -> tuple[Arm, Row] | None:
    """The arm that scores highest, if it beats the trivial predictor; and of its seeds, the best on dev."""
    standings = [standing(one, column, [arm.size for arm in one.arms]) for one in study.comparisons]
    winners = [one for one in standings if one and one.has_a_best]
    if not winners:
        return None
    arm = max(winners, key=lambda one: one.score).top
    rows = max(arm.by_seed(column), key=lambda rows: statistics.fmean(row.best for row in rows))
    return arm, next(row for row in rows if row.scoring == column[0])


def instructions(arm: Arm, row: Row, out: Path) -> str:
    job = row.job.stored
    ckpt = job["checkpoint"]
    for run in arm.runs:
        if run.settings["seed"] == row.pretraining_seed:
            ckpt = str(run.weights)
    if ckpt.endswith(".pt") and not Path(ckpt).exists():
        return f"Its weights, {ckpt}, are gone."
    if not row.lr:
        if job["model"]["from_scratch"]:
            return "So there is no encoder worth exporting."
        return block(export(ckpt, out / "best" / "encoder"))
    if "other_flags" not in job or job["code"] != identity.code_of("fine-tuning"):
        return "Other code scored it. Repeat the study's command, and this report will have the commands that ship it."

    folder = out / "best" / row.scoring.task
    flags: Flags = {"task": job["task"], "ckpt": ckpt, "from_scratch": job["model"]["from_scratch"]}
    flags |= job["other_flags"] | job["typed"] | ({"lr": row.lr} if row.job.search else {})
    flags |= {"seeds": row.seed, "save_best": True, "out": folder / "fine-tuning"}
    is_cross_validated = flags.pop("folds", None)  # which trains no one model
    name = "*" if is_cross_validated else results.folder_name(job)
    best = folder / "fine-tuning" / job["task"] / name / f"seed{row.seed}" / "best.pt"
    return block(fine_tune(flags), export(str(best), folder / "model"))


def fine_tune(flags: Record) -> str:
    words = ["plainbert", "finetune"] if IS_INSTALLED else ["python", os.path.relpath(finetune.__file__)]
    for name, value in flags.items():
        if value is True:
            words.append(flag(name))
        elif value is not False:
            words += [flag(name), *map(str, value if isinstance(value, list) else [value])]
    return shlex.join(words)


def export(ckpt: str, folder: Path) -> str:
    command = ["plainbert", "export"] if IS_INSTALLED else ["python", "-m", "tools.export"]
    return shlex.join([*command, ckpt, str(folder), "--overwrite"]).replace("/*/", "/'*'/")  # for the shell to fill


def block(*commands: str) -> str:
    return "\n".join(["To export it:", "", "```", *commands, "```"])
