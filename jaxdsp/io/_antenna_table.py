"""The antenna table: a CSV file of positions, with optional names, cable delays and flags."""

import csv
import functools
import itertools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._antennas import Antennas
from ._header import FileError, PathLike, warn
from ._observation import Observation

MAX_BYTES = 2**24
SEPARATORS = (",", ";", "\t", "|", " ")
AXES = ("east", "north", "up")
SPELLINGS = {
    "east": "east e easting",
    "north": "north n northing",
    "up": "up u height",
    "name": "name antenna ant antennaname antname station stand id antennaid number",
    "delay": "delay cabledelay",
    "delay_x": "delayx xdelay cabledelayx",
    "delay_y": "delayy ydelay cabledelayy",
    "flagged": "flagged flag bad",
}
COLUMNS = {spelling: column for column, spellings in SPELLINGS.items() for spelling in spellings.split()}
METRES = {"": 1.0, "cm": 0.01, "mm": 0.001, "km": 1000.0, "ft": 0.3048}
METRES |= dict.fromkeys(("m", "metres", "meters"), 1.0)
SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "\N{GREEK SMALL LETTER MU}s": 1e-6, "ns": 1e-9, "ps": 1e-12}
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# Numbers with marks between their thousands, by their decimal mark.
GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([\s'{other}]\d{{3}})+([{mark}]\d*)?") for mark, other in (".,", ",.")
}
# An antenna may be named #3, and a spreadsheet's #N/A or #DIV/0! stands in a row that is meant to count.
COMMENT = re.compile(r"#(?!(\d+|N/A|[A-Z/0]+[!?])$)")
SUMMARIES = ("total", "sum", "mean", "average")
TRUTHS = dict.fromkeys(("1", "true", "yes", "y"), True) | dict.fromkeys(("0", "false", "no", "n", ""), False)


class Column(NamedTuple):
    place: int
    title: str
    unit: str


def read_antennas(path: PathLike, observation: Observation | None = None) -> Antennas:
    """Read a table with the columns east, north and up, and optionally name, delay (or delay_x, delay_y) and flagged.

    Args:
        observation: if given, the rows are matched to its antennas: by name where it names them, otherwise in order.

    Raises:
        FileError: naming the line and the value that cannot be read without guessing.
    """
    path = Path(path)
    if path.stat().st_size > MAX_BYTES:
        raise FileError(path, f"it has more than {MAX_BYTES} bytes, which is too large for an antenna table")
    try:
        antennas = _Table(path, path.read_text(encoding="utf-8-sig").splitlines()).antennas()
    except UnicodeDecodeError:
        raise FileError(path, "it is not UTF-8 text; save it as CSV UTF-8") from None
    except csv.Error as error:
        raise FileError(path, f"it is not CSV: {error}") from None
    return antennas if observation is None else _matched(path, antennas, observation)


def _matched(path: Path, antennas: Antennas, observation: Observation) -> Antennas:
    rows = {name.casefold(): row for row, name in enumerate(antennas.names)}
    wanted = [name.casefold() for name in observation.antenna_names]
    if len(wanted) == observation.antennas:
        # The Allen Telescope Array appends the letter of the tuning to each name.
        for names in (wanted, [name[:-1] for name in wanted]):
            if len(rows.keys() & names) == len(names):
                return antennas.take([rows[name] for name in names])
        unknown = next((name for name in observation.antenna_names if name.casefold() not in rows), "")
        if any(name in rows for name in wanted):
            raise FileError(path, f"it has no antenna {unknown!r}, which the recording has")
        warn(path, f"it has none of the recording's antenna names, such as {unknown!r}; taking its rows in order")
    if len(antennas.names) != observation.antennas:
        raise FileError(path, f"it has {len(antennas.names)} antennas, but the recording has {observation.antennas}")
    return antennas


def _columns(cells: list[str]) -> list[tuple[str, Column]]:
    """The cells of a header that name a known column, as in `East (m)` or `delay_x_ns`."""
    found = []
    for place, title in enumerate(cells):
        words = re.findall(r"[^\W_]+", title.casefold())
        whole, stem = "".join(words), "".join(words[:-1])
        if whole in COLUMNS:
            found.append((COLUMNS[whole], Column(place, title, "")))
        elif stem in COLUMNS and words[-1] in METRES | SECONDS:
            found.append((COLUMNS[stem], Column(place, title, words[-1])))
    return found


def _row(lines: list[str], first: int, separator: str) -> tuple[list[str], int]:
    """The cells of the row that begins at `lines[first]`, and the next index: past the end if a quote stays open."""
    rest = (" ".join(lines[i].split()) if separator == " " else lines[i] for i in range(first, len(lines)))
    reader = csv.reader(
        (f"{line}\n" for line in itertools.chain(rest, [""])), delimiter=separator, skipinitialspace=True
    )
    return [" ".join(cell.split()) for cell in next(reader)], first + reader.line_num


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The number of the line that ends the first row naming east, north and up, its separator and its cells."""
    head = [line.removeprefix("#") for line in lines[:100]]
    for index, separator in itertools.product(range(len(head)), SEPARATORS):
        titles, number = _row(head, index, separator)
        is_prose = separator == " " and "," in head[index]  # Such as "Positions east, north, up".
        if set(AXES) <= {key for key, _ in _columns(titles)} and not is_prose:
            return number, separator, titles
    raise FileError(path, "no line names the columns east, north and up (metres from the site)")


class _Table:
    """The rows below the header, split as it is."""

    def __init__(self, path: Path, lines: list[str]) -> None:
        self.path = path
        start, separator, titles = _find_header(path, lines)
        self.columns = self._known(titles, start)
        self.rows: list[tuple[int, list[str]]] = []
        while start < len(lines):
            number, (cells, start) = start + 1, _row(lines, start, separator)
            if cells and COMMENT.match(cells[0]):
                start = number  # A comment has one line, whatever its quotes.
                continue
            if not any(cells) or cells == titles:
                continue
            if start > len(lines):
                raise self._error(number, "a quote opens and never closes")
            if any(cells[len(titles) :]):
                raise self._error(number, f"it has {len(cells)} cells, but the header has {len(titles)}")
            cells += [""] * (len(titles) - len(cells))
            if cells[0].casefold().rstrip(":") in SUMMARIES:
                warn(path, f"line {number}: {cells[0]!r} is taken for a summary, not an antenna")
            elif self.rows or not self._took_units(cells):
                self.rows.append((number, cells))
        if not self.rows:
            raise FileError(path, "it has no rows below its header")

    def _known(self, titles: list[str], line: int) -> dict[str, Column]:
        columns: dict[str, Column] = {}
        # Of several columns that could be the name, the one that says so is.
        for key, column in sorted(_columns(titles), key=lambda found: "name" not in found[1].title.casefold()):
            if columns.setdefault(key, column) != column and key != "name":
                raise self._error(line, f"both {columns[key].title!r} and {column.title!r} give the {key}")
        used = {column.place for column in columns.values()}
        if ignored := [title for place, title in enumerate(titles) if title and place not in used]:
            warn(self.path, f"ignoring the columns {', '.join(map(repr, ignored))}")
        return columns

    def _took_units(self, cells: list[str]) -> bool:
        """Whether this is a row of units, which then apply to the columns that have none."""
        units = {key: cells[column.place].strip("()[]-").casefold() for key, column in self.columns.items()}
        if not all(cells[self.columns[axis].place] and units[axis] in METRES for axis in AXES):
            return False
        self.columns = {key: column._replace(unit=column.unit or units[key]) for key, column in self.columns.items()}
        return True

    def _error(self, line: int, cause: str) -> FileError:
        return FileError(self.path, f"line {line}: {cause}")

    def antennas(self) -> Antennas:
        positions = np.stack([self._numbers(self.columns[axis], METRES) for axis in AXES], axis=1)
        delays = [self.columns.get(key, self.columns.get("delay")) for key in ("delay_x", "delay_y")]
        seconds = [self._numbers(column, SECONDS) if column else np.zeros(len(self.rows)) for column in delays]
        return Antennas(self._names(), positions, np.stack(seconds), self._flags())

    def _cells(self, column: Column) -> list[tuple[int, str]]:
        return [(line, cells[column.place]) for line, cells in self.rows]

    def _numbers(self, column: Column, units: dict[str, float]) -> NDArray[np.float64]:
        if column.unit not in units:
            example = "delay_ns" if units is SECONDS else "east_m"
            raise FileError(self.path, f"the column {column.title!r} needs a unit that suits it, as in {example}")
        return np.array([self._number(line, column, cell) for line, cell in self._cells(column)]) * units[column.unit]

    def _number(self, line: int, column: Column, cell: str) -> float:
        text = cell.replace("\N{MINUS SIGN}", "-")
        if self._decimal_mark is None and "," in text:
            raise self._error(line, f"the comma in {cell!r} may mark decimals or thousands; write it with a point")
        if GROUPED[self._decimal_mark or "."].fullmatch(text):
            text = re.sub(rf"[^-\d{self._decimal_mark or '.'}]", "", text)
        elif self._decimal_mark == "," and "." in text:
            raise self._error(line, f"{cell!r} has a decimal point, but other numbers have a decimal comma")
        if self._decimal_mark == ",":
            text = text.replace(",", ".")
        if not NUMBER.fullmatch(text) or not abs(float(text)) < 1e12:
            raise self._error(line, f"{column.title} is {cell!r}, but needs to be a plain number")
        return float(text)

    @functools.cached_property
    def _decimal_mark(self) -> str | None:
        """What the first number that can be read in only one way uses."""
        numeric = [column for key, column in self.columns.items() if key not in ("name", "flagged")]
        for _, cell in itertools.chain.from_iterable(map(self._cells, numeric)):
            marks = re.findall(r"[.,]", cell)
            if marks and marks.count(marks[-1]) == 1 and not re.fullmatch(r"\D?[1-9]\d{0,2}[.,]\d{3}", cell):
                return marks[-1]
        return None

    def _names(self) -> tuple[str, ...]:
        if "name" not in self.columns:
            return tuple(map(str, range(len(self.rows))))
        lines: dict[str, int] = {}
        for line, name in self._cells(self.columns["name"]):
            if not name or lines.setdefault(name, line) != line:
                raise self._error(line, f"{name!r} is on line {lines[name]} too" if name else "the name is empty")
        return tuple(lines)

    def _flags(self) -> NDArray[np.bool_]:
        if "flagged" not in self.columns:
            return np.zeros(len(self.rows), bool)
        cells = self._cells(self.columns["flagged"])
        for line, cell in cells:
            if cell.casefold() not in TRUTHS:
                raise self._error(line, f"the flag is {cell!r}, but needs to be 1, 0, true, false, yes, no or empty")
        return np.array([TRUTHS[cell.casefold()] for _, cell in cells])
