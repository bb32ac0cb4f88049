"""Finding the wanted columns among those that a table has."""

import re
from collections.abc import Sequence

from support.cli import UserError

Columns = Sequence[Sequence[str]]  # for each wanted column, the names it may go by


def simplified(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def locate(names: Sequence[str], columns: Columns) -> list[int | None]:
    """The index of each column among `names`: by its exact name, or else whatever the case and spacing."""
    loose = [simplified(name) for name in names]
    found: list[int | None] = []
    for aliases in columns:
        matches = [names.index(alias) for alias in aliases if alias in names]
        matches += [loose.index(simplified(alias)) for alias in aliases if simplified(alias) in loose]
        found.append(matches[0] if matches else None)
    return found


class MissingColumn(UserError):
    def __init__(self, where: object, names: Sequence[str], columns: Columns) -> None:
        missing = next(aliases[0] for aliases, at in zip(columns, locate(names, columns), strict=True) if at is None)
        super().__init__(f"{where} has no column {missing!r}; its columns are {', '.join(names)[:200] or 'none'}")
