"""How labels are compared."""

import re
import unicodedata


def spelling(label: object) -> str:
    """As it is written, without padding."""
    name = "" if label is None or label != label else str(label)
    return unicodedata.normalize("NFC", name).strip().replace("\u2212", "-")


def label_name(label: object) -> str:
    """Without what spreadsheets and data frames do to a whole number: 1.0 or 1E+00 for 1.

    Exactly three zeros stay, since 1,000 and 1.000 may be a thousand.
    """
    return re.sub(r"^(-?\d+)([.,](?!000$)0+)?([Ee]\+0+)?$", r"\1", spelling(label))


def label_key(label: object) -> str:
    """Equal for labels that differ only in that, or in case, character width, spacing or a closing full stop."""
    name = re.sub(r"(?<=\w)\.$", "", unicodedata.normalize("NFKC", label_name(label)).casefold())
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", "_", name)
