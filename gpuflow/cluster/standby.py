"""The worker's half of `gpuflow.placement.standby`: the task that stands by, and the room that it may take over."""

import asyncio
from collections.abc import Hashable

from gpuflow.cluster.protocol import GrantLease


class StandbyGate:
    def __init__(self) -> None:
        self._terms: GrantLease | None = None
        self._opened = asyncio.Event()
        #: Since the worker's last report, so the ledger still counts them.
        self._ended_bytes = 0
        self._ended_kinds: set[str] = set()

    def hold(self, terms: GrantLease) -> None:
        self.open()
        self._terms, self._opened = terms, asyncio.Event()

    def holds(self, key: Hashable) -> bool:
        return self._terms is not None and self._terms.key == key

    async def wait(self, key: Hashable) -> None:
        while self.holds(key):  # it may have been taken back and granted again meanwhile
            await self._opened.wait()

    def open(self, lease_id: int | None = None) -> None:
        if self._terms and lease_id in (None, self._terms.lease_id):
            self._terms = None
            self._opened.set()

    def note_end(self, kind: str, limit_bytes: int) -> None:
        self._ended_bytes += limit_bytes
        self._ended_kinds.add(kind)

    def promote(self, resident_change_bytes: int, *, may_promote: bool) -> int | None:
        """Call it for each report, which must then tell of the lease that it returns."""
        terms, freed_bytes, kinds = self._terms, self._ended_bytes - resident_change_bytes, self._ended_kinds
        self._ended_bytes, self._ended_kinds = 0, set()
        if terms is None or terms.standby is None or not may_promote:
            return None
        if freed_bytes < terms.standby.lacks_bytes or (terms.standby.needs_place and terms.kind not in kinds):
            return None
        self.open()
        return terms.lease_id
