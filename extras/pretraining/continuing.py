"""Starting from trained weights.

--init takes the weights alone. --continue-from also takes over a run's settings, optimizer and place in the data.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from extras import checkpoints
from extras.objectives import parts
from extras.objectives.base import System
from extras.pretraining import fast
from extras.pretraining.settings import RESULT_FLAGS, Settings
from extras.pretraining.steps import Setup
from model import SIZES, MaskedLM, Network
from support import checkpoint, cli, files, identity, upgrade
from support.budget import LIMITS
from support.checkpoint import Checkpoint
from support.cli import Flags, UserError, flag, note
from support.optimizer import Optimizer
from support.run_folder import CORPUS, begun_run, only, title
from support.tokenizer import Tokenizer

COPY = "started-from-{}.pt"  # in a run's folder, with the hash of the file that it stands for
FIXED = ("objective", "seq_len", "rows", "seed", "recipe", "arch")  # these decide the network or the order of the data
OF_ONE_LAUNCH = ["out", "exit_after", "allow_edits", "init", "continue_from"]
OF_ONE_LAUNCH += ["device", "precision", "micro_batch_size", "compile"]


@dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint
    flags: Flags  # of the command line

    @classmethod
    def of(cls, flags: Flags, load: Callable[[str], Checkpoint]) -> "Start | None":
        """None for a run from fresh weights."""
        if not flags.keys() & {"init", "continue_from"}:
            return None
        if "init" in flags and "continue_from" in flags:
            raise UserError("--init and --continue-from both name the first weights: give one")
        key = "init" if "init" in flags else "continue_from"
        return cls(first_weights_of_begun_run(flags, key) or load(flags[key]), flags)

    def all_flags(self) -> Flags:
        """The user's, and those that the checkpoint decides."""
        flags = self.flags
        if "continue_from" in flags:
            flags = inherited(flags, self.checkpoint) | flags
            flags = {"out": f"runs/{Path(self.checkpoint.settings['out']).name}-continued"} | flags
        elif objective := own_objective(self.checkpoint):
            flags = {"objective": objective} | flags
        config = self.checkpoint.config
        own = {"size": f"L{config.layers}-H{config.hidden}-A{config.heads}", "arch": self.checkpoint.arch}
        for key, value in own.items():
            if key in flags and SIZES.get(flags[key], flags[key]) != value:
                advice = f"leave {flag(key)} out"
                raise UserError(f"{flag(key)} {flags[key]} differs from that of the first weights, {value}: {advice}")
        return flags | own

    def defaults(self, recipe: str, recipes_lr: float) -> Flags:
        stored = self.checkpoint.defaults
        lr = fast.init_lr(stored, self.checkpoint.config) if recipe == "fast" else stored.init_lr or recipes_lr
        found = {"lr": float(f"{lr:.3g}")}
        return found if stored.init_dropout is None else found | {"dropout": stored.init_dropout}

    def network(self, system: System, settings: Settings, tokenizer: Tokenizer) -> Network:
        """The checkpoint's encoder, with its head too if that fits the system."""
        init = self.checkpoint
        if Tokenizer(init.tokenizer).fingerprint() != tokenizer.fingerprint():
            advice = f"prepare it with --tokenizer {settings.init}"
            raise UserError(f"--init has another tokenizer than the corpus: {advice}")
        if settings.seq_len > init.config.max_length:
            raise UserError(f"--init has {init.config.max_length} positions: lower --seq-len to that")
        network = system.network(checkpoints.encoder_of(init, dropout=settings.dropout))
        if title(init.head.kind or "") == title(settings.objective):
            checkpoint.load_weights(network, init.weights)
        elif isinstance(network, MaskedLM) and checkpoints.has_mlm_head(init):
            reused = {name: weight for name, weight in init.weights.items() if not name.startswith("heads.")}  # a sum's
            checkpoint.load_weights(network, network.state_dict() | reused)
        else:
            checkpoints.load_pretrained_head(
                network, {n: w for n, w in init.weights.items() if n.startswith("pooler.")}
            )
            note(f"--init has no head for {settings.objective}, so the head starts from fresh weights")
        return network

    def continue_run(self, run: Setup) -> Setup:
        """With what only fine-tuning uses of the first weights. --continue-from goes on where the earlier run stopped.

        Warming up to the full learning rate undoes more than a short run can make good, so the learning rate that
        was taken over is lowered in proportion where the new budget is smaller than all that went before.
        """
        earlier = self.checkpoint
        settings = run.settings
        classifier = run.network.encoder.sequence_classifier(1, "cls").state_dict()
        names = [name for name in earlier.weights if name in classifier and not name.startswith(("encoder", "output"))]
        kept = {name: earlier.weights[name] for name in names}
        folder = replace(run.folder, metadata=replace(run.folder.metadata, weights=kept))
        if settings.init:
            return replace(run, folder=replace(folder, inputs=folder.inputs | {"--init": earlier.hash}))
        reached = earlier.pretraining
        assert reached
        if reached.inputs[CORPUS] != folder.inputs[CORPUS]:
            raise UserError(f"--continue-from was trained on another corpus than {settings.data}: for that, use --init")
        inputs = folder.inputs | {"--continue-from": earlier.hash, "lineage": lineage(earlier)}
        seen = round(reached.epoch * len(run.sequences))
        steps = min(folder.budget.steps, folder.budget.seconds * reached.step / reached.seconds)
        lr_share = min(1.0, steps * settings.batch_size / seen) if settings.lr == earlier.settings["lr"] else 1.0
        return replace(run, folder=replace(folder, inputs=inputs), seen=seen, peak_lr=lr_share * settings.lr)

    def begin(self, run: Setup, optimizer: Optimizer) -> None:
        """Call once the run's folder has accepted the run. A new one keeps a copy of first weights that may move."""
        settings = run.settings
        earlier = self.checkpoint
        is_new = not run.folder.saved.step
        if is_new and may_move(settings.init or settings.continue_from or "") and cli.is_first_rank():
            checkpoint.write(Path(settings.out, COPY.format(earlier.hash)), replace(earlier, resume=None))
        if settings.init:
            return self.note_what_init_leaves(run)
        if is_new:
            load_optimizer(earlier, optimizer)
        cli.say(f"going on after {run.seen:,} sequences, at a peak learning rate of {run.peak_lr:.3g}")
        if changed := identity.changed(upgrade.code(earlier.code, run.folder.own_files), run.folder.metadata.code):
            note(f"{earlier.path} was trained with another {cli.listed(changed)}; the run goes on under the new code")

    def note_what_init_leaves(self, run: Setup) -> None:
        if not self.checkpoint.pretraining:
            return
        was = self.checkpoint.settings
        left = []
        is_same_order = all(was[key] == getattr(run.settings, key) for key in ("seed", "seq_len", "rows"))
        if is_same_order and self.checkpoint.pretraining.inputs[CORPUS] == run.folder.inputs[CORPUS]:
            left.append("replays the sequences that it has already seen (another --seed reorders them)")
        if "recipe" not in self.flags and was["recipe"] != run.settings.recipe:
            left.append(f"uses --recipe {run.settings.recipe}, where it had --recipe {was['recipe']}")
        if left:
            advice = "To extend a run, use --continue-from"
            note(f"--init takes only the weights, so this run {', and '.join(left)}. {advice}")


def own_objective(start: Checkpoint) -> str | None:
    """What it was pretrained with, unless that needs a teacher or a user's file. Those go on as MLM, if they can."""
    trained_with = start.settings["objective"] if start.pretraining else None
    if trained_with and trained_with != "distill" and not parts.files(trained_with):
        return trained_with
    return "mlm" if checkpoints.has_mlm_head(start) else None


def may_move(name: str) -> bool:
    """A last.pt moves on with its run, and a bare name may come to mean the file of another run under runs/."""
    return Path(name).name == "last.pt" or (Path(name).name == name and not Path(name).exists())


def first_weights_of_begun_run(flags: Flags, key: str) -> Checkpoint | None:
    """If this very command has begun a run, what the flag `key` named then. So the same command resumes that run."""
    name = flags[key]
    if not may_move(name):
        return None
    default_folders = Path("runs").glob("*-init*" if key == "init" else "*-continued*")
    named = only(flags, [key, *RESULT_FLAGS])
    for folder in [Path(flags["out"])] if "out" in flags else sorted(default_folders):
        config = begun_run(folder)
        if not config or only(config["settings"], named) != named:
            continue
        hash = config["inputs"][flag(key)]
        copy = folder / COPY.format(hash)
        for path in [copy, *Path("runs").glob(f"*/{Path(name).name}")]:  # with no copy, the file may still be there
            if path.exists() and (path == copy or files.digest(path) == hash):
                return replace(checkpoints.read(path), path=path, hash=hash)
    return None


def inherited(flags: Flags, earlier: Checkpoint) -> Flags:
    """The earlier run's settings, but for the limits if any is among the `flags`."""
    if not earlier.pretraining:
        name = flags["continue_from"]
        raise UserError(f"--continue-from needs a day file or the last.pt of a run; {name} is neither")
    was = earlier.settings
    if parts.files(was["objective"]) and "objective" not in flags:
        raise UserError(f"a checkpoint never runs a file by itself: add --objective {was['objective']}")
    for key, value in only(flags, FIXED).items():
        if value != only(was, FIXED)[key]:
            advice = "To change it, start from these weights with --init"
            raise UserError(f"--continue-from keeps {flag(key)} {was[key]}. {advice}")

    dropped = [*OF_ONE_LAUNCH, *LIMITS] if flags.keys() & LIMITS else OF_ONE_LAUNCH
    settings = {key: value for key, value in was.items() if key not in dropped} | {"short_steps": 0}
    if was.get("final_rate"):  # it goes on at the rate that it was moving to
        settings |= {"rate": was["final_rate"], "final_rate": None}
    return settings


def load_optimizer(earlier: Checkpoint, optimizer: Optimizer) -> None:
    """A day file has no optimizer state, but the last.pt beside it has, if that is of the same step."""
    path = earlier.path
    assert path
    saved = earlier
    if not earlier.resume and path.with_name("last.pt").exists():
        saved = checkpoints.read(path.with_name("last.pt"))
    assert earlier.pretraining
    if saved.resume and saved.pretraining and saved.pretraining._replace(day=0) == earlier.pretraining._replace(day=0):
        optimizer.load_state_dict(saved.resume.optimizer | {"skipped": 0})
    else:
        note(f"no last.pt has the optimizer of {path}, so it starts afresh and the loss rises first")


def lineage(earlier: Checkpoint) -> str:
    """Equal for checkpoints of one day whose runs, and those that they continued, differ in their seed alone."""
    assert earlier.pretraining
    counted = set(RESULT_FLAGS) - {"seed", "objective"}
    settings = {key: value for key, value in earlier.settings.items() if key in counted and value}
    return files.digest(settings, earlier.pretraining.day, earlier.pretraining.inputs.get("lineage"))
