"""Lines of cells as Markdown, LaTeX and CSV. A line starts with a size and a name, which stay text in each."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from support.finetuning.predictions import inert
from tools.compare.verdict import BEST, NOT_TOLD_APART

LATEX_SIGNS = {"\\": r"\textbackslash{}", "~": r"$\sim$", "^": r"\^{}", "<": "$<$", ">": "$>$", "|": "$|$"}
LATEX = str.maketrans(LATEX_SIGNS | {character: "\\" + character for character in "&%$#_{}"})


def as_markdown(lines: Sequence[Sequence[str]]) -> str:
    header, *body = (
        [re.sub(r"([\\|<\[`*~]|\b_|_\b)", r"\\\1", text) for text in line[:2]] + list(line[2:]) for line in lines
    )
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *body])


def as_csv(lines: Sequence[Sequence[Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for line in lines:
        writer.writerow([inert(cell) if isinstance(cell, str) else cell for cell in line])
    return text.getvalue()


def escaped(text: str) -> str:
    return text.translate(LATEX).replace("--", "-{}-")


def as_latex(lines: Sequence[Sequence[str]]) -> str:
    header, *body = (" & ".join(map(escaped, line)) + r" \\" for line in lines)
    start = rf"\begin{{tabular}}{{ll{'r' * (len(lines[0]) - 2)}}}"
    return "\n".join([start, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}", ""])


def as_booktabs(lines: Sequence[Sequence[str]], caption: str) -> str:
    """A whole table for a paper, with a rule between sizes. One size alone needs no column."""
    header, *body = lines
    first = 0 if len({size for size, *_ in body} - {"", "other"}) > 1 else 1
    text = [r"% Needs \usepackage{booktabs}", r"\begin{table*}[t]", r"\centering\small"]
    text += [rf"\begin{{tabular}}{{{'l' * (2 - first)}{'c' * (len(header) - 2)}}}", r"\toprule"]
    text.append(" & ".join(map(escaped, header[first:])) + r" \\")
    last_size = None
    for size, name, *cells in body:
        if size != last_size:
            text.append(r"\midrule")
        names = [escaped(size) if size != last_size else "", f"{{{escaped(name)}}}"]  # LaTeX would read a leading [
        text.append(" & ".join([*names[first:], *map(typeset, cells)]) + r" \\")
        last_size = size
    return "\n".join([*text, r"\bottomrule", r"\end{tabular}", rf"\caption{{{caption}}}", r"\end{table*}", ""])


def typeset(cell: str) -> str:
    """61.0 (1.4) * becomes a bold 61.0 with 1.4 below the line."""
    if not cell:
        return "--"
    mean, *rest = cell.split()
    text = rf"\mathbf{{{mean}}}" if BEST in rest else mean
    if rest and rest[0].startswith("("):
        text += rf"_{{\pm {rest[0].strip('()')}}}"
    if NOT_TOLD_APART in rest:
        text += r"^{\dagger}"
    return f"${text}$"
