"""Keep results in a JSON Lines file, so that none is computed twice."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def read_records(path: Path) -> list[Record]:
    """Return the file's records. Each has a ``key`` that says what was run."""
    records = []
    for number, line in enumerate(path.read_text().splitlines(), 1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise SystemExit(f"{path}, line {number}, isn't a whole JSON record. Delete the line.") from error
    return records


class Results:
    """The records in the file ``out``, or in memory only if that is ``None``."""

    def __init__(self, out: Path | None) -> None:
        self.out = out
        self.records = read_records(out) if out and out.exists() else []
        if out:  # Better to fail now than after the first run.
            out.parent.mkdir(parents=True, exist_ok=True)
            out.touch()

    def get(self, key: Record, compute: Callable[[], Record]) -> Record:
        """Return the record of ``key``, which is computed and saved first if there is none."""
        for record in self.records:
            if record["key"] == key:
                return record
        line = json.dumps({"key": key} | compute())
        if self.out:
            with self.out.open("a") as file:
                file.write(f"{line}\n")
        self.records.append(json.loads(line))
        return self.records[-1]
