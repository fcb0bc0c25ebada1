"""The GPU hours that each owner has used in each workspace, kept across restarts."""

import datetime
from collections import defaultdict
from collections.abc import Iterable

import msgspec

from kcoral_jupyter import home
from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.link.admin import GpuHours
from kcoral_server import logs
from kcoral_server.scheduling.scheduler import SlotRequest
from kcoral_server.tokens import owner_name

_WRITE_EVERY = 60


class UsageLedger:
    """Adds up the time for which requests hold GPUs. A killed server loses the last minute."""

    def __init__(self, now: float) -> None:
        self._path = home.folder("usage.json")
        self._unwritten = defaultdict[tuple[str, str], float](float)
        self._counted_at = now
        self._written_at = now

    def count(self, active: Iterable[SlotRequest], now: float) -> None:
        """Charge the `active` requests for the time since the last call."""
        for request in (each for each in active if each.gpus):
            seconds = now - max(self._counted_at, request.started or 0)
            self._unwritten[owner_name(request.owner), request.workspace] += request.gpus * seconds
        self._counted_at = now
        if now - self._written_at > _WRITE_EVERY:
            self._written_at = now
            self.write()

    def totals(self) -> list[GpuHours]:
        """What is on disk, and what has been counted since."""
        stored = home.load(self._path, "usage") or {"usage": []}
        rows = {(r.owner, r.workspace): r for r in msgspec.convert(stored["usage"], list[GpuHours])}
        for key, seconds in self._unwritten.items():
            row = rows.get(key) or GpuHours(*key, 0, datetime.date.today().isoformat())
            rows[key] = msgspec.structs.replace(row, gpu_hours=row.gpu_hours + seconds / 3600)
        return sorted(rows.values(), key=lambda row: -row.gpu_hours)

    def write(self) -> None:
        """Store the totals. If that fails, as on a full disk, the time stays for the next try."""
        try:
            if self._unwritten:
                home.store(self._path, {"usage": msgspec.to_builtins(self.totals())})
            self._unwritten.clear()
        except (KCoralError, msgspec.ValidationError) as error:
            logs.event("could not record usage", error=str(error))
