"""What Unicode says about writing systems. `regex` knows its properties, and training does not import it."""

import functools
from typing import Any


@functools.cache
def pattern(text: str) -> Any:
    import regex

    return regex.compile(text, regex.V1)


# Letters of the scripts that put no spaces between words: Chinese, Japanese, Thai, Khmer and others.
UNSPACED = r"[[\p{Line_Break=ID}\p{Line_Break=CJ}\p{Line_Break=SA}]&&\p{L}]"

# The end of a sentence by a sign that is not ASCII, with what closes after it. No space need follow.
OTHER_SIGNS = r"[\p{Sentence_Terminal}--[.?!]]\p{Sentence_Terminal}*+(?!(?<=\d\p{SB=ATerm})\d)"
CLOSING = r"""(?:[\p{Pe}\p{Pf}\p{Pi}"']++(?=\s)|[\p{Pe}\p{Pf}]*+)"""
OTHER_ENDING = rf"(?:{OTHER_SIGNS}|[?!]++(?={UNSPACED})){CLOSING}(?=\s*[^\s\p{{SB=SContinue}}])"


def lacks_spaces(text: str) -> bool:
    return not text.isascii() and len(pattern(UNSPACED).findall(text)) > sum(map(str.isalpha, text)) / 3
