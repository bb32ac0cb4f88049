"""Reading --stop-words."""

import re
import unicodedata
from pathlib import Path

from objectives import STOP_WORDS
from support.cli import UserError
from support.text import read_lines


def read_stop_words(name: str) -> frozenset[str]:
    """The built-in English list, a file of words, or a language from NLTK's downloaded lists."""
    if name.lower() == "english":
        return STOP_WORDS
    if Path(name).is_file():
        text = " ".join(line.partition("#")[0] for _, line in read_lines(Path(name)))
        words = re.findall(r'[^\s,;"]+', text)
    else:
        from nltk.corpus import stopwords

        try:
            words = stopwords.words(name.lower()) if name.isalpha() else []
        except (LookupError, OSError, ValueError):
            words = []
    if not words:
        raise UserError(
            f"--stop-words {name} is neither a file of words nor a language that NLTK has here "
            "(python -m nltk.downloader stopwords fetches its lists)"
        )
    return frozenset(unicodedata.normalize("NFC", word).lower() for word in words)
