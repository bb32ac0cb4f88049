"""Fetching from the Hugging Face Hub, failing in seconds when it cannot be reached."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from support.cli import UserError, first_line

TIMEOUT = 8  # seconds


def is_hub_id(name: str) -> bool:
    """Whether `name` reads as namespace/name rather than as a mistyped path."""
    looks_like_file = re.search(r"\.(txt|jsonl?|gz|pt|parquet|arrow|csv|tsv)$", name)
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not looks_like_file and not Path(name).exists()


@contextlib.contextmanager
def explained(repo: str, advice: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the Hub's clients raise many unrelated types
        raise UserError(f"could not get {repo} from the Hugging Face Hub ({first_line(error)}). {advice}") from None


def list_files(repo: str, kind: str) -> list[str]:
    """Also the test that the Hub answers: its download calls retry for minutes."""
    from huggingface_hub import HfApi

    info = (HfApi().dataset_info if kind == "dataset" else HfApi().model_info)(repo, timeout=TIMEOUT)
    return [file.rfilename for file in info.siblings or []]


def fetch(repo: str, kind: str, pick: Callable[[Sequence[str]], list[str]], advice: str) -> Path:
    """The cached folder of `repo`, holding the files that `pick` chooses. Offline, what is cached serves."""
    from huggingface_hub import constants, hf_hub_download

    with explained(repo, advice):
        try:
            names = pick(list_files(repo, kind))
        except Exception:
            cache = Path(constants.HF_HUB_CACHE) / f"{kind}s--{repo.replace('/', '--')}"
            if (cache / "refs/main").exists():
                folder = cache / "snapshots" / (cache / "refs/main").read_text().strip()
                if pick([str(path.relative_to(folder)) for path in folder.rglob("*")]):
                    return folder
            raise
        if not names:
            raise UserError(f"{repo} on the Hugging Face Hub lacks the files needed. {advice}")
        paths = [Path(hf_hub_download(repo, name, repo_type=kind)) for name in names]
        return paths[0].parents[names[0].count("/")]


def stream_rows(repo: str, config: str | None) -> Iterator[dict[str, Any]]:
    """The training split of a data set, a row at a time."""
    with explained(repo, "Give local files instead: python data.py FOLDER --out CORPUS"):
        list_files(repo, "dataset")
        import datasets

        yield from datasets.load_dataset(repo, config, split="train", streaming=True)
