"""Read the columns of a log from CSV, Parquet or NPZ, as people save them."""

import csv
import fnmatch
import itertools
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import osc

from tools.common import need

MAX_BYTES, MAX_ROWS = 16 << 30, 50_000_000
CHUNK_CELLS = 4_000_000
WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
INSTALL = "pandas pyarrow matplotlib"


def plain(name: str) -> str:
    return "_".join(name.split()).casefold()


def matching(names: Sequence[str], pattern: str) -> list[str]:
    """The column of that name; else the parts of that array; else those that fit the pattern."""
    wanted = plain(pattern)
    found = [name for name in names if name == pattern]
    found = found or [name for name in names if plain(name) == wanted]
    found = found or [n for n in names if re.fullmatch(re.escape(wanted) + r"_\d+", plain(n))]
    return found or [name for name in names if name and fnmatch.fnmatchcase(plain(name), wanted)]


class Log:
    """A table on disk. A chunk's index is what `place` calls its rows."""

    names: list[str]
    place, decimal = "row", "."

    def __init__(self, path: Path) -> None:
        self.path, self.pandas = path, need("pandas", INSTALL)

    def chunks(self, numeric: list[str], labels: list[str]) -> Iterator[Any]:
        raise NotImplementedError

    def numbers(self, column: Any) -> np.ndarray:
        """A column as float32. A blank is NaN, and anything else that is no number is an error."""
        if column.dtype.kind not in "biuf":
            text = column.astype("string").str.strip().str.lower().replace(WORDS)
            text = text.str.replace("\N{MINUS SIGN}", "-").replace({"": None, "nan": None})
            if self.decimal == ",":  # 1.234 must not pass for a decimal
                text = text.str.replace(".", "?", regex=False).str.replace(",", ".", regex=False)
            parsed = self.pandas.to_numeric(text, errors="coerce")
            for row in column.index[parsed.isna() & text.notna()][:1]:
                value = str(column[row])[:40]
                hint = f" Write it with only digits and {self.decimal!r}" * bool(
                    re.search(r"\d", value)
                )
                where = f"{self.place} {row} has {value!r} in {column.name!r}"
                raise osc.InputError(f"{where}, which is not a number.{hint}")
            column = parsed
        with np.errstate(over="ignore"):
            return column.to_numpy(np.float32, na_value=np.nan)

    def read(self, numeric: list[str], labels: list[str]) -> Any:
        """The numeric columns as float32 and the labels as they are, less the blank rows."""
        for name in numeric + labels:
            osc.require(self.names.count(name) == 1, f"two columns are called {name!r}")
        parts, rows = [], 0
        for chunk in self.chunks(numeric, labels):
            values = {name: self.numbers(chunk[name]) for name in numeric}
            part = self.pandas.DataFrame(values, chunk.index).dropna(how="all")
            for name in labels:
                part[("label", name)] = chunk[name]
            parts.append(part)
            check_size(rows := rows + len(part), len(numeric))
        osc.require(rows, f"{self.path} has no rows of data")
        return self.pandas.concat(parts)


def check_size(rows: int, columns: int) -> None:
    fits = rows <= MAX_ROWS and rows * columns <= osc.MAX_VALUES
    osc.require(fits, f"the log has over {MAX_ROWS:,} rows or {osc.MAX_VALUES:,} values")


class Csv(Log):
    place = "line"

    def __init__(self, path: Path, landmarks: list[str], decimal: str | None) -> None:
        """The header is the line, and the separator the mark, that show the most `landmarks`."""
        super().__init__(path)
        with path.open(encoding="utf-8-sig", newline="") as file:
            head = list(itertools.islice(file, 2_000))
        osc.require(any(line.strip() for line in head), f"{path} is empty")
        best = (-1, -1, -1)
        for separator in ",;\t|":
            rows = csv.reader(head, delimiter=separator, skipinitialspace=True)
            for number, cells in enumerate(itertools.islice(rows, 100)):
                names = [cell.strip() for cell in cells]
                found = {name for pattern in landmarks for name in matching(names, pattern)}
                if (rank := (len(found), sum(map(bool, names)), -number)) > best:
                    best, self.names, self.separator = rank, names, separator
                    self.skipped = rows.line_num
        body = csv.reader(head[self.skipped :], delimiter=self.separator, skipinitialspace=True)
        self.sample, self.given_decimal = list(body), decimal

    def find_decimal(self, numeric: list[str]) -> str:
        places = [self.names.index(name) for name in numeric]
        cells = [row[i].strip() for row in self.sample for i in places if i < len(row)]
        commas = [cell for cell in cells if re.fullmatch(r"\W?[\d. ]*,\d+([eE].?\d+)?", cell)]
        if any(not re.fullmatch(r"\W?[1-9]\d{0,2},\d{3}", cell) for cell in commas):
            return ","
        for cell in commas[:1]:
            problem = f"{cell} may be a decimal or a number of thousands"
            raise osc.InputError(f"{problem}: pass --decimal , or save it without the comma")
        return "."

    def chunks(self, numeric: list[str], labels: list[str]) -> Iterator[Any]:
        self.decimal, pandas = self.given_decimal or self.find_decimal(numeric), self.pandas
        columns = [name if name in numeric + labels else i for i, name in enumerate(self.names)]
        with warnings.catch_warnings(), self.path.open(encoding="utf-8-sig", newline="") as file:
            warnings.simplefilter("error", pandas.errors.ParserWarning)  # it would drop cells
            for _ in range(self.skipped):
                file.readline()
            reader = pandas.read_csv(
                file, sep=self.separator, decimal=self.decimal, names=columns, index_col=False,
                dtype={name: str for name in labels if name not in numeric}, low_memory=False,
                keep_default_na=False, na_values=[""], skipinitialspace=True,
                skip_blank_lines=False, chunksize=CHUNK_CELLS // len(columns),
            )  # fmt: skip
            try:
                for chunk in reader:
                    yield chunk.set_axis(chunk.index + self.skipped + 1)
            except (pandas.errors.ParserError, pandas.errors.ParserWarning) as error:
                line = re.search(r"fields in line (\d+)", str(error))
                where = f"line {int(line[1]) + self.skipped}" if line else "a line"
                cause = "an unclosed quote" if "EOF" in str(error) else "more cells than the header"
                raise osc.InputError(f"{where} of {self.path} has {cause}") from None


def spread(name: str, array: np.ndarray) -> dict[str, np.ndarray]:
    """An array [row] or [row, part], as named columns."""
    if array.ndim == 1:
        return {name: array}
    return {f"{name}_{i}": column for i, column in enumerate(array.T)} if array.ndim == 2 else {}


class Parquet(Log):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.file = need("pyarrow.parquet", INSTALL).ParquetFile(path)
        check_size(self.file.metadata.num_rows, 1)
        first = next(self.file.iter_batches(1), None)
        osc.require(first, f"{path} has no rows of data")
        self.homes = {
            name: key for key in self.file.schema_arrow.names for name in self.columns(first, key)
        }
        self.names = list(self.homes)

    def columns(self, batch: Any, key: str) -> dict[str, np.ndarray]:
        values = batch[key].to_numpy(zero_copy_only=False)
        if not isinstance(values[0], np.ndarray):
            return {key: values}
        lengths = {len(row) if row is not None else 0 for row in values}
        osc.require(len(lengths) == 1, f"the lists in {key!r} differ in length")
        return spread(key, np.stack(values))

    def chunks(self, numeric: list[str], labels: list[str]) -> Iterator[Any]:
        keys, start = list({self.homes[name] for name in numeric + labels}), 0
        for batch in self.file.iter_batches(CHUNK_CELLS // len(self.names), columns=keys):
            columns = {name: x for key in keys for name, x in self.columns(batch, key).items()}
            yield self.pandas.DataFrame(columns, range(start, start := start + len(batch)))


class Npz(Log):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        osc.require(size <= MAX_BYTES, f"{path} unpacks to over {MAX_BYTES >> 30} GiB")
        self.columns: dict[str, np.ndarray] = {}
        with np.load(path, allow_pickle=False) as file:
            for key in file:
                try:
                    self.columns |= spread(key, np.asarray(file[key]))
                except ValueError:
                    print(f"note: {key!r} holds Python objects, which are never loaded")
        self.names = list(self.columns)

    def chunks(self, numeric: list[str], labels: list[str]) -> Iterator[Any]:
        columns = {name: self.columns[name] for name in numeric + labels}
        usual = Counter(map(len, columns.values())).most_common(1)[0][0]
        for name, column in columns.items():
            osc.require(len(column) == usual, f"{name!r} has {len(column)} rows, not {usual}")
            columns[name] = column.astype(column.dtype.newbyteorder("="), copy=False)
        yield self.pandas.DataFrame(columns, copy=False)


def open_log(path: Path, landmarks: list[str], decimal: str | None) -> Log:
    osc.require(path.is_file(), f"there is no file {path}")
    osc.require(path.stat().st_size <= MAX_BYTES, f"{path} is over {MAX_BYTES >> 30} GiB")
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv", ".txt"):
        return Csv(path, landmarks, decimal)
    reader = {".parquet": Parquet, ".pq": Parquet, ".npz": Npz}.get(suffix)
    if reader is None:
        raise osc.InputError(f"{path} is not a .csv, .tsv, .txt, .parquet or .npz file")
    try:
        return reader(path)
    except osc.InputError:
        raise
    except (ValueError, zipfile.BadZipFile) as error:
        raise osc.InputError(f"{path} is damaged, or is not what its name says: {error}") from None
