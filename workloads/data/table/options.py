"""How a table's file is read. Training and predict differ only in these options."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

Decimal = Literal["point", "comma"]


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    encoding: str = "utf-8"
    decimal: Decimal | None = None
    """The file's decimal mark. A cell with the other one is an error."""
    quoting: bool | None = None
    """False makes `"` an ordinary character. None is True, but refuses an ambiguous quote."""
    has_header: bool = True
    """False names the columns `1`, `2` and so on."""
    sheet_name: str | None = None
    categorical: tuple[str, ...] = ()
    """`data.categorical`, which a recommended value must extend."""
    is_version_1: bool = False
    """Selects the rules of release 0.1.0, so that its runs keep their rows and features."""
    run_decimal: Decimal | None = None
    """In predict, the run's `data.decimal`."""
    training_decimals: Mapping[str, Decimal] = field(default_factory=dict)
    """In predict, the decimal mark of the run's training files, by their separator."""
    training_magnitudes: Mapping[str, float] = field(default_factory=dict)
    """In predict, each numeric column's root mean square in training."""
    known_categories: Mapping[str, Collection[str]] = field(default_factory=dict)
    """In predict, each column's categories. A row that starts with one is no footer."""
    option_template: str = "data.{}={}"
    """How an error message formats an option and its value."""

    def get_expected_decimal(self, separator: str | None) -> Decimal | None:
        """Return the decimal mark for a cell such as `9.500`, which can be read in two ways."""
        # A comma-separated file rarely has decimal commas, even if the run's other files had.
        run_decimal = None if (separator, self.run_decimal) == (",", "comma") else self.run_decimal
        return self.decimal or run_decimal or self.training_decimals.get(separator or "")

    def format_option(self, name: str, *values: str) -> str:
        if self.option_template.startswith("--"):
            name = name.replace("_", "-")
        return " or ".join(self.option_template.format(name, value) for value in values)
