"""Fetching from the Hugging Face Hub, failing in seconds when it cannot be reached."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from support.cli import UserError, first_line

TIMEOUT = 8  # seconds, for a first answer
REVISIONS = {  # of what is fetched without being named, so that a later edit on the Hub changes no result
    "FacebookAI/roberta-base": "e2da8e2f811d1448a5b465c236feacd80ffbac7b",
    "nyu-mll/glue": "bcdcba79d07bc864c1c254ccfcedcce55bcc9a8c",
    "rajpurkar/squad": "7b6d24c440a36b6815f21b70d25016731768db1f",
    "Salesforce/wikitext": "b08601e04326c79dfdd32d625aee71d232d685c3",
    "wikimedia/wikipedia": "b04c8d1ceb2f5cd4588862100d08de323dccfbaa",
}
LOCAL_ADVICE = "Give local files instead: python data.py FOLDER --out CORPUS"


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


def fetch_model(repo: str, names: Sequence[str], advice: str) -> Path:
    """The cached folder of `repo`, with those of these files that it has. Offline, what is cached serves.

    They are asked for by name, as transformers does, since a mirror may serve no listing.
    """
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    is_online = answers()
    paths = []
    for name in names:
        try:
            paths.append(hf_hub_download(repo, name, revision=REVISIONS.get(repo), local_files_only=not is_online))
        except Exception as error:
            response = getattr(error.__cause__, "response", None)  # a mirror's 404 does not say what is missing
            is_absent = isinstance(error, EntryNotFoundError)
            if is_online and isinstance(error, LocalEntryNotFoundError):
                is_absent = response is not None and response.status_code == 404  # or else it is an outage
            if not is_absent:
                raise failure(repo, error if is_online else None, advice) from None
    if not paths:
        raise failure(repo, FileNotFoundError(f"it has no {names[0]}") if is_online else None, advice)
    return Path(paths[0]).parent


def fetch_data(repo: str, pattern: str, advice: str) -> Path:
    """The cached folder of a data set, with the files that match. Offline, what is cached serves."""
    from huggingface_hub import snapshot_download

    is_online = answers()
    options: dict[str, Any] = {"repo_type": "dataset", "allow_patterns": [pattern], "local_files_only": not is_online}
    try:
        return Path(snapshot_download(repo, revision=REVISIONS.get(repo), tqdm_class=QuietBar, **options))
    except Exception as error:
        raise failure(repo, error if is_online else None, advice) from None


class DataSet:
    """The training split of one. Its files are downloaded into the Hub's cache, which keeps those that are whole."""

    def __init__(self, repo: str, config: str | None) -> None:
        if not answers():
            raise failure(repo, None, LOCAL_ADVICE)
        import datasets

        self.repo = repo
        with self.failing(LOCAL_ADVICE):
            self.builder = datasets.load_dataset_builder(repo, config, revision=REVISIONS.get(repo))
            self.first_rows = list(self.builder.as_streaming_dataset("train").take(1))  # before any download

    @contextlib.contextmanager
    def failing(self, advice: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise failure(self.repo, error, advice) from None

    def rows(self) -> Iterator[dict[str, Any]]:
        import datasets

        files = self.builder.config.data_files
        with self.failing("Repeat the command, which keeps the files that it has"):
            files["train"] = datasets.DownloadManager().download(list(files["train"]))
            yield from self.builder.as_streaming_dataset("train")
