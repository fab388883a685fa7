"""What a run measured, and its JSON form."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.rows import Row
from benchmarks.settings import Setting


@dataclass
class Entry:
    """One setting of one engine on one row."""

    setting: Setting
    rates: list[float] = field(default_factory=list)  # one a round
    peak_bytes: int = 0
    quality: float | None = None
    failure: str | None = None

    @property
    def rate(self) -> float:
        return statistics.median(self.rates) if self.rates and not self.failure else 0.0

    @property
    def is_peer(self) -> bool:
        return self.setting.engine != "regard"


@dataclass
class RowResult:
    row: Row
    entries: list[Entry]
    limit: float | None = None  # the rate that the machine's ceilings allow

    @property
    def regard(self) -> Entry | None:
        """Regard as the row prescribes it: with speculation, if the row has any."""
        own = (entry for entry in self.entries if entry.rate and not entry.is_peer)
        return next((entry for entry in own if entry.setting.speculate == self.row.speculate), None)

    @property
    def peers(self) -> list[Entry]:
        """Each peer at its fastest setting, the fastest peer first."""
        best: dict[str, Entry] = {}
        for entry in sorted(self.entries, key=lambda entry: -entry.rate):
            if entry.rate and entry.is_peer:
                best.setdefault(entry.setting.engine, entry)
        return list(best.values())

    @property
    def ratio(self) -> float | None:
        return self.regard.rate / self.peers[0].rate if self.regard and self.peers else None


@dataclass
class Results:
    machine: dict[str, str]
    versions: dict[str, str]
    ceilings: dict[str, float]
    rows: list[RowResult] = field(default_factory=list)

    @property
    def hardware(self) -> str:
        return f"{self.machine['cores']} cores of {self.machine['processor']}"

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Results:
        saved = json.loads(path.read_text())
        results = cls(saved["machine"], saved["versions"], saved["ceilings"])
        for result in saved["rows"]:
            entries = [Entry(**entry | {"setting": Setting(**entry["setting"])}) for entry in result["entries"]]
            results.rows.append(RowResult(Row(**result["row"]), entries, result["limit"]))
        return results
