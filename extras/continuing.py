"""Starting from trained weights.

--init takes the weights alone. --continue-from also takes over a run's settings, optimizer and place in the data.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from extras.systems import parts
from model import SIZES, MaskedLM
from support import checkpoint, cli, files
from support.checkpoint import Checkpoint
from support.cli import Role, UserError, flag, note
from support.optimizer import Optimizer
from support.run_folder import CORPUS, Run
from support.run_settings import Settings
from support.tokenizer import Tokenizer

IMPORTED_LR = 2e-5  # at most, for --init from a Hugging Face model


@dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint
    typed: dict[str, Any]  # the user's flags

    @classmethod
    def of(cls, typed: dict[str, Any], load: Callable[[str], Checkpoint]) -> "Start":
        if "init" in typed and "continue_from" in typed:
            raise UserError("--init and --continue-from both name the first weights: give one")
        return cls(load(typed.get("init") or typed["continue_from"]), typed)

    def flags(self, folder: Callable[[str], str]) -> dict[str, Any]:
        """The user's, and those that the checkpoint decides. `folder` makes a run's folder from its name."""
        given = self.typed
        if "continue_from" in given:
            given = inherited(given, self.checkpoint) | given
            given = {"out": folder(f"{Path(self.checkpoint.settings['out']).name}-continued")} | given
        config = self.checkpoint.config
        own = {"size": f"L{config.layers}-H{config.hidden}-A{config.heads}", "arch": self.checkpoint.arch}
        for key, value in own.items():
            if key in given and SIZES.get(given[key], given[key]) != value:
                advice = f"leave {flag(key)} out"
                raise UserError(f"{flag(key)} {given[key]} differs from that of the first weights, {value}: {advice}")
        return given | own

    def defaults(self, papers_lr: float) -> dict[str, Any]:
        """A published model was most often trained far longer and at a larger batch size, so it needs a lower rate."""
        if self.checkpoint.settings:
            return {}
        return {"lr": min(papers_lr, IMPORTED_LR), "dropout": self.checkpoint.config.dropout}

    def network(self, task: Any) -> nn.Module:
        """The checkpoint's encoder, with its head too if that fits the task."""
        init = self.checkpoint
        settings = task.settings
        if Tokenizer(init.tokenizer).fingerprint() != task.tokenizer.fingerprint():
            advice = f"prepare it with --tokenizer {settings.init}"
            raise UserError(f"--init has another tokenizer than the corpus: {advice}")
        if settings.seq_len > init.config.max_length:
            raise UserError(f"--init has {init.config.max_length} positions: lower --seq-len to that")
        network = task.network(checkpoint.encoder_of(init, dropout=settings.dropout))
        if parts.title(init.head.kind or "") == parts.title(settings.objective):
            checkpoint.load_weights(network, init.weights)
        elif isinstance(network, MaskedLM) and checkpoint.has_mlm_head(init):
            reused = {name: weight for name, weight in init.weights.items() if not name.startswith("heads.")}  # a sum's
            checkpoint.load_weights(network, network.state_dict() | reused)
        elif os.environ.get("RANK", "0") == "0":
            note(f"--init has no head for {settings.objective}, so the head starts from fresh weights")
        return network

    def continue_run(self, run: Run) -> Run:
        """With --continue-from, from the sequence at which the earlier run stopped.

        Warming up to the full learning rate undoes more than a short run can make good, so the rate that was taken
        over is lowered in proportion where the new budget is smaller than all that went before.
        """
        earlier = self.checkpoint
        settings = run.settings
        if settings.init:
            return replace(run, inputs=run.inputs | {"--init": earlier.hash})
        reached = earlier.pretraining
        assert reached
        if reached.inputs[CORPUS] != run.inputs[CORPUS]:
            raise UserError(f"--continue-from was trained on another corpus than {settings.data}: for that, use --init")
        inputs = run.inputs | {"--continue-from": earlier.hash, "lineage": lineage(earlier)}
        seen = round(reached.epoch * len(run.sequences))
        steps = min(run.budget.steps, run.budget.seconds * reached.step / reached.seconds)
        lr_share = min(1.0, steps * settings.batch_size / seen) if settings.lr == earlier.settings["lr"] else 1.0
        return replace(run, inputs=inputs, earlier=earlier.path, seen=seen, lr_share=lr_share)

    def announce(self, run: Run) -> None:
        """Where a continued run goes on, or what --init leaves behind of a run of ours."""
        if run.seen:
            cli.say(f"going on after {run.seen:,} sequences, at a peak learning rate of {run.peak_lr:.3g}")
        if not (run.settings.init and self.checkpoint.pretraining):
            return
        was = self.checkpoint.settings
        left = []
        is_same_order = all(was[key] == getattr(run.settings, key) for key in ("seed", "seq_len", "rows"))
        if is_same_order and self.checkpoint.pretraining.inputs[CORPUS] == run.inputs[CORPUS]:
            left.append("replays the sequences that it has already seen (another --seed reorders them)")
        if "recipe" not in self.typed and was["recipe"] != run.settings.recipe:
            left.append(f"uses --recipe {run.settings.recipe}, where it had --recipe {was['recipe']}")
        if left:
            advice = "To extend a run, use --continue-from"
            note(f"--init takes only the weights, so this run {', and '.join(left)}. {advice}")


def inherited(given: dict[str, Any], earlier: Checkpoint) -> dict[str, Any]:
    """The earlier run's settings, but for the limits if any is `given`."""
    if not earlier.pretraining:
        name = given["continue_from"]
        raise UserError(f"--continue-from needs a day file or the last.pt of a run; {name} is neither")
    was: dict[str, Any] = {key: tuple(one) if isinstance(one, list) else one for key, one in earlier.settings.items()}
    if parts.files(was["objective"]) and "objective" not in given:
        raise UserError(f"a checkpoint never runs a file by itself: add --objective {was['objective']}")
    for key in cli.named(Settings, Role.MODEL):
        if key in given and parts.title(str(given[key])) != parts.title(str(was[key])):
            advice = "To change it, start from these weights with --init"
            raise UserError(f"--continue-from keeps {flag(key)} {was[key]}. {advice}")

    dropped = ["init", *cli.named(Settings, Role.LAUNCH, Role.SPEED)]
    if given.keys() & set(limits := cli.named(Settings, Role.LIMIT)):
        dropped += limits
    settings = {key: value for key, value in was.items() if key not in dropped}
    if was.get("final_rate"):  # it goes on at the rate that it was moving to
        settings |= {"rate": was["final_rate"], "final_rate": None}
    return settings


def load_optimizer(path: Path, optimizer: Optimizer, aloud: bool) -> None:
    """A day file has no optimizer state, but the last.pt beside it has, if that is of the same step."""
    saved = earlier = checkpoint.read(path)
    if not earlier.resume and path.with_name("last.pt").exists():
        saved = checkpoint.read(path.with_name("last.pt"))
    assert earlier.pretraining
    if saved.resume and saved.pretraining and saved.pretraining._replace(day=0) == earlier.pretraining._replace(day=0):
        optimizer.load_state_dict(saved.resume.optimizer | {"skipped": 0})
    elif aloud:
        note(f"no last.pt has the optimizer of {path}, so it starts afresh and the loss rises first")


def lineage(earlier: Checkpoint) -> str:
    """Equal for checkpoints of one day whose runs, and those that they continued, differ in their seed alone."""
    assert earlier.pretraining
    counted = set(cli.named(Settings, *cli.CHANGES_RESULT)) - {"seed", "objective"}
    settings = {key: value for key, value in earlier.settings.items() if key in counted and value}
    return files.digest(settings, earlier.pretraining.day, earlier.pretraining.inputs.get("lineage"))
