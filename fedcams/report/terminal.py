"""A report's summary tables as text."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len, set_cell_size
from rich.console import Console

from fedcams.report.tables import Table


def print_tables(headline: str, tables: Sequence[Table]) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    console.print(headline)
    for table in tables:
        # A pipe has no width, and a row on one line can be searched.
        heading, *rows = format_lines(table, console.width if console.is_terminal else None)
        console.print(f"\n{table.title}\n{heading}", style="bold", soft_wrap=True)
        console.print("\n".join(rows), soft_wrap=True)
        if table.conclusion:
            console.print(table.conclusion, soft_wrap=not console.is_terminal)
        console.print(table.note, style="dim")


def format_lines(table: Table, width: int | None = None) -> Iterator[str]:
    """If the table exceeds `width`, each name goes above its values, so that neither wraps."""
    rows = [["Setting", *table.columns]]
    for group, row in zip(table.groups, table.rows, strict=True):
        rows.append([group.row_name, *(cell.text for cell in row)])
    if not table.shows_settings:
        rows = [row[1:] for row in rows]
    name_width, *widths = (max(map(cell_len, column)) for column in zip(*rows, strict=True))
    for index, (name, *cells) in enumerate(rows):
        values = "  ".join(cell.rjust(size) for cell, size in zip(cells, widths, strict=True))
        if width is None or name_width + 2 + len(values) <= width:
            yield f"{set_cell_size(name, name_width)}  {values}"
        else:
            yield f"{name}\n{values}" if index else values
