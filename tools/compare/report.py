"""A study's report: the verdict, the paper's Table 1, and what a reader needs to trust them."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from support.cli import UserError, note
from support.files import make_folder, write_text
from tools.compare import figures, pareto, tables, verdict
from tools.compare.cautions import cautions, other_code
from tools.compare.formats import as_booktabs, as_csv, as_latex, as_markdown
from tools.compare.study import gather

LEGEND = (
    "Best dev scores: the mean (and standard deviation) over all seeds, which are counted as pretraining x "
    "fine-tuning. `*` is the best of its size, if that beats the majority class. `~` cannot be told from the best: "
    "the 95% interval of their difference holds 0. Each interval is for one pair of rows, so among many pairs a few "
    "will mislead."
)
GAINS_LEGEND = (
    "Points above the same size and architecture with no pretraining. `~` cannot be told from no gain, and `?` rests "
    "on one seed."
)
CAPTION = (
    r"Dev scores: the mean over seeds, with the standard deviation. \textbf{Bold} is the best of its size, if that "
    r"beats the majority class. $\dagger$ cannot be told from the best: the 95\% interval of their difference, paired "
    r"on the dev examples and with pretraining seeds as replicates, holds 0."
)
ONE_SEED_CAPTION = " For a row with one pretraining seed, the interval leaves out the variation between pretrainings."


def bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {line}" for line in dict.fromkeys(lines))


def write(out: Path, folders: Sequence[Path], objectives: Sequence[str] = ()) -> str:
    """Write the report's files into `out`, and return its text. `objectives` say where users' files are now."""
    rows, left_out = gather(folders, objectives)
    if not rows:
        raise UserError(f"no finished run under {out / 'runs'}; name run folders with --runs")
    make_folder(out)
    columns = tables.columns_of(rows)
    headlines = tables.headlines(columns)
    lines = tables.table(rows, columns)
    caption = CAPTION + ONE_SEED_CAPTION if any(len(row.runs) == 1 for row in rows) else CAPTION
    files = {
        "table1.csv": as_csv(tables.unrounded(rows, columns)),
        "table1.tex": as_latex(lines),
        "scores.tex": as_booktabs([line[: 2 + len(columns)] for line in lines], caption),
        "leads.csv": as_csv(tables.every_pair(rows, columns)),
        "seeds.csv": as_csv(tables.every_seed(rows)),
    }
    for name, text in files.items():
        write_text(out / name, text)

    pictures = []
    if importlib.util.find_spec("matplotlib"):
        pictures = figures.draw(out, rows, columns, headlines)
    else:
        note("the figures need an extra: pip install matplotlib, then repeat with --report-only")

    sections = ["# Results", verdict.write(rows, headlines), *other_code(rows), as_markdown(lines).rstrip(), LEGEND]
    if notes := [*cautions(rows), *left_out]:
        sections.append(bullets(notes))
    if leads := tables.gains(rows, columns):
        sections.append(f"## Gain from pretraining\n\n{as_markdown(leads)}\n{GAINS_LEGEND}")
    if headlines:
        sizes, about_sizes = pareto.table(rows, *next(iter(headlines.items())))
        if sizes:
            sections.append(f"## Sizes\n\n{as_markdown(sizes)}\n{about_sizes}")
    text = "\n\n".join(sections)
    images = "\n".join(f"![{name}]({name}.png)" for name in pictures)
    write_text(out / "report.md", f"{text}\n\n{images}\n")
    written = ", ".join(["report.md", *files])
    if pictures:
        written += f", and as .png and .pdf: {', '.join(pictures)}"
    return f"\n{text}\n\nIn {out}: {written}"
