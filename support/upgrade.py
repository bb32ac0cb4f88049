"""What earlier releases stored, in today's form. Each reader calls this once, after loading.

The upgrade is in memory. A .pt file is never rewritten, since results name a model by its file's hash.
"""

from collections.abc import Sequence
from pathlib import Path

from model import Config
from support import files
from support.cli import Flags, with_tuples
from support.defaults import Defaults, lr_for, of_pretrained, of_published
from support.files import Record
from support.identity import Code, own_hashes

# Settings that came after the first release or are beyond the paper, with the values of work that lacks them.
ADDED_RUN_RESULTS = {
    "recipe": "paper",
    "arch": "bert",
    "final_rate": None,
    "short_steps": 0,
    "loss_weights": (),
    "temperature": 2.0,
    "corruptions": ("permute", "infill"),
}
ADDED_RUN_INPUTS = {"stop_words": "english", "init": None, "continue_from": None, "teacher": None}
ADDED_TO_RUNS = ADDED_RUN_RESULTS | ADDED_RUN_INPUTS | {"compile": False, "tensorboard": False, "allow_edits": False}
ADDED_JOB_FLAGS = {"freeze_embeddings": False, "folds": None, "dev_from_train": False}
ADDED_TO_JOBS = ADDED_JOB_FLAGS | {"dropout": 0.1, "patience": 5, "paper's stopping rule": False}
ADDED_TO_MUON = {
    "tuning": {"momentum": 0.95, "betas": (0.9, 0.999), "adam_factor": 1.0, "decay_share": 1.0, "in_heads": False}
}

# Version 1 of a stage was stored as one hash: of this text, and of the files of a user's objective.
FIRST_HASHES = {"pretraining": "7f8e40e1f3b50efd", "fine-tuning": "4fe2bab8055d2297", "probe": "181e48c16d9fa1e5"}


def code(stored: Code | str | None, own_files: Sequence[Path] = ()) -> Code:
    """Any other hash stands for a version that is unknown. One that covered `own_files` is known only given those."""
    found = stored if isinstance(stored, dict) else {"version": stored or "unknown"}
    if any(found["version"] == files.digest(first, *own_files) for first in FIRST_HASHES.values()):
        return {"version": "1", **own_hashes(own_files)}
    return found


def run_settings(stored: Flags) -> Flags:
    return with_tuples(stored) | {name: value for name, value in ADDED_TO_RUNS.items() if name not in stored}


def run_config(stored: Record) -> Record:
    """A config.json. `typed` is None where the flags that were typed are not known."""
    typed = with_tuples(stored["typed"]) if "typed" in stored else None
    inputs = {name: hash for name, hash in stored["inputs"].items() if hash}
    upgraded = {"settings": run_settings(stored["settings"]), "inputs": inputs, "code": code(stored["code"])}
    return stored | upgraded | {"typed": typed}


def checkpoint(stored: Record) -> Record:
    settings = stored.get("settings", {})
    if "day" in stored:
        settings = run_settings(settings)
    if isinstance(settings.get("label_column"), str):
        settings = settings | {"label_column": (settings["label_column"],)}
    if "muon" in stored.get("resume", {}).get("optimizer", {}):
        stored = stored | {"resume": stored["resume"] | {"optimizer": ADDED_TO_MUON | stored["resume"]["optimizer"]}}
    return stored | {"settings": settings, "code": code(stored.get("code"))}


def defaults(stored: Record, arch: str, config: Config, pooling: str | None) -> Defaults:
    """Of a checkpoint, or of an export's record. Where they are not stored, they follow from its settings."""
    if "defaults" in stored:
        kept = dict(stored["defaults"])
        if kept.pop("init_max_lr", None):  # one rate for published models of every size
            kept["init_lr"] = lr_for(config)
        return Defaults(**kept)
    settings = stored.get("settings", {})
    published = of_published(config, pooling)
    if "recipe" not in settings:  # a best.pt, which has only the settings of its fine-tuning
        return published._replace(lr=max(published.lr, settings.get("lr", 0)))
    began_published = pooling if "day" in stored else settings["init"]  # a run took only such a model's pooling over
    found = published if began_published else of_pretrained(config, settings["seq_len"])
    found = found._replace(length=max(found.length, settings["seq_len"]))
    is_fast = settings["recipe"] == "fast"
    if not began_published and (is_fast or arch != "bert"):
        found = found._replace(is_papers=False, pooling="mean" if is_fast else "cls")
    return after_fast_run(found, config, settings) if is_fast else found


def after_fast_run(found: Defaults, config: Config, settings: Flags) -> Defaults:
    """By the fast recipe's rules as those releases had them, whatever they are today."""
    lr = min(0.3 * settings["lr"], 1.5e-3 * 128 / max(128, config.hidden))
    if lr > found.lr:
        found = found._replace(is_papers=False, lr=lr)
    if "repeated" in settings["objective"].split("+"):
        found = found._replace(dropout=0.0)
    has_started_trained = settings["init"] or found.init_lr
    return found._replace(init_fast_lr=settings["lr"] if has_started_trained else 0.2 * settings["lr"])


def result(stored: Record) -> Record:
    """A seed's result.json, or a probe's file."""
    return stored | {"code": code(stored.get("code"))}


def job(stored: Record, results: Sequence[Record]) -> Record:
    """A job.json, given its seeds' results from the oldest to the latest. Its splits and code were only in those."""
    splits = {name: hash for one in results for name, hash in one["splits"].items()} | stored.get("splits", {})
    first, *others = [one["code"] for one in results] or [{"version": "1"}]
    of_all_seeds = first if all(other == first for other in others) else code(None)
    return {"code": of_all_seeds} | stored | {"splits": splits, "settings": ADDED_TO_JOBS | stored["settings"]}


def typed_flags(job: Record, is_searched: bool) -> Flags:
    """Where a job's are not known, all its settings stand in, but for a learning rate that a search chose."""
    settings = job["settings"] | {"pooling": job["model"].get("pooling"), "precision": None}
    return job.get("typed", settings | {"lr": "searched"} if is_searched else settings)


def export_record(config: Record, tokenizer_config: Record, has_task_head: bool) -> Record | None:
    """What our export keeps in its config.json, or None for any other folder. The first kept only a head's length."""
    if isinstance(config.get("plainbert"), dict):
        return config["plainbert"]
    has_our_tokenizer = tokenizer_config.get("tokenizer_class") == "PreTrainedTokenizerFast"
    if "transformers_version" in config or not (has_our_tokenizer and has_task_head):
        return None
    return {"max_length": tokenizer_config.get("model_max_length"), "pooling": config.get("classifier_pooling", "cls")}


def export_weights(stored: Record) -> Record:
    """Of a `modern` encoder. Its masked-LM head had a bare bias, and no decoder."""
    return {"decoder.bias" if name == "bias" else name: weight for name, weight in stored.items()}
