"""Write tables of text for a terminal, Markdown, LaTeX or CSV. Whatever is in them stays text."""

import csv
import io
import re
from dataclasses import dataclass, field


@dataclass
class Table:
    title: str
    rows: list[list[str]]  # the header comes first
    notes: list[str] = field(default_factory=list)


def printable(text: str) -> str:
    """Line breaks, terminal escapes and the like, spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def terminal(table: Table) -> str:
    rows = [[printable(text) for text in row] for row in table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["─" * width for width in widths])
    lines = ["  ".join([r[0].ljust(widths[0]), *map(str.rjust, r[1:], widths[1:])]) for r in rows]
    return "\n".join([printable(table.title), "", *lines, *map(printable, table.notes)])


def markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$#!@]|:(?=\S)|(?<=www)\.)", r"\\\1", printable(text))

    rows = [[escape(text) for text in row] for row in table.rows]
    rows.insert(1, [":--", *["--:"] * (len(rows[0]) - 1)])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    notes = ["", *(f"- {escape(note)}" for note in table.notes)] if table.notes else []
    return "\n".join([f"**{escape(table.title)}**", "", *lines, *notes])


LATEX = {c: "\\" + c for c in "&%$#_{}"} | {c: f"{{{c}}}" for c in "[]*"}
LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
LATEX |= {"±": r"$\pm$", "→": r"$\to$", "†": r"\dag{}", "–": "--"}


def latex(table: Table) -> str:
    def escape(text: str) -> str:
        return printable(text).translate(str.maketrans(LATEX))

    header, *body = [" & ".join(map(escape, row)) + r" \\" for row in table.rows]
    caption = escape(" ".join([f"{table.title}.", *table.notes]))
    lines = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
    lines += [rf"\begin{{tabular}}{{l{'r' * (len(table.rows[0]) - 1)}}}", r"\hline", header]
    return "\n".join([*lines, r"\hline", *body, r"\hline", r"\end{tabular}", r"\end{table}"])


def comma_separated(rows: list[list[object]]) -> str:
    """A spreadsheet runs a cell that opens like a formula, so such text gets a leading quote."""

    def escape(value: object) -> object:
        if not isinstance(value, str):
            return value
        return re.sub(r"^(?=\s*[=+\-@])", "'", printable(value))

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([map(escape, row) for row in rows])
    return text.getvalue().rstrip("\n")
