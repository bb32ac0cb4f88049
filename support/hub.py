"""Fetching from the Hugging Face Hub, failing in seconds when it cannot be reached."""

import contextlib
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from support.cli import UserError, first_line

TIMEOUT = 8  # seconds


class QuietBar(tqdm):
    """Shown only on a terminal, and only if there is something to wait for."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.update(disable=None, delay=1, leave=False)
        super().__init__(*arguments, **options)


def is_hub_id(name: str) -> bool:
    """Whether `name` reads as namespace/name rather than as a mistyped path."""
    looks_like_file = re.search(r"\.(txt|jsonl?|gz|pt|parquet|arrow|csv|tsv)$", name)
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not looks_like_file and not Path(name).exists()


@functools.cache
def answers() -> bool:
    """Asked first, since behind a firewall the Hub's clients wait or retry for minutes."""
    from huggingface_hub import constants, get_session

    with contextlib.suppress(Exception):  # they raise many unrelated types
        get_session().head(constants.ENDPOINT, timeout=TIMEOUT)
        return True
    return False


def failure(repo: str, error: Exception | None, advice: str) -> UserError:
    from huggingface_hub.errors import GatedRepoError

    cause = first_line(error) if error else "it cannot be reached"
    if isinstance(error, GatedRepoError) or "is a gated dataset" in cause:
        cause = "it is gated"
        advice = "Ask for access on its page, and then log in with: hf auth login"
    return UserError(f"could not get {repo} from the Hugging Face Hub ({cause}). {advice}")


def fetch(repo: str, kind: str, patterns: list[str], advice: str) -> Path:
    """The cached folder of `repo`, with the files that match. Offline, what is cached serves."""
    from huggingface_hub import snapshot_download

    is_online = answers()
    try:
        folder = snapshot_download(
            repo, repo_type=kind, allow_patterns=patterns, local_files_only=not is_online, tqdm_class=QuietBar
        )
    except Exception as error:
        raise failure(repo, error if is_online else None, advice) from None
    return Path(folder)


def stream_rows(repo: str, config: str | None) -> Iterator[dict[str, Any]]:
    """The training split of a data set, a row at a time."""
    advice = "Give local files instead: python data.py FOLDER --out CORPUS"
    if not answers():
        raise failure(repo, None, advice)
    import datasets

    try:
        yield from datasets.load_dataset(repo, config, split="train", streaming=True)
    except Exception as error:
        raise failure(repo, error, advice) from None
