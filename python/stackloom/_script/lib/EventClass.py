"""Objects for samples, with the registers of Intel's raw PEBS records decoded."""

from __future__ import annotations

import struct

EVTYPE_GENERIC, EVTYPE_PEBS, EVTYPE_PEBS_LL, EVTYPE_IBS = range(4)

_PEBS_SIZE, _PEBS_WITH_LATENCY_SIZE = 144, 176


class PerfEvent:
    event_num = 0

    def __init__(
        self,
        name: str,
        comm: str,
        dso: str,
        symbol: str,
        raw_buf: bytes,
        ev_type: int = EVTYPE_GENERIC,
    ) -> None:
        vars(self).update(
            name=name, comm=comm, dso=dso, symbol=symbol, raw_buf=raw_buf, ev_type=ev_type
        )
        PerfEvent.event_num += 1

    def show(self) -> None:
        line = (
            "PMU event: name={name!s:>12}, symbol={symbol!s:>24}, comm={comm!s:>8}, dso={dso!s:>12}"
        )
        print(line.format_map(vars(self)))

    def _take_words(self, names: str, raw_buf: bytes, offset: int) -> None:
        words = struct.unpack_from(f"{len(names.split())}Q", raw_buf, offset)
        vars(self).update(zip(names.split(), words))


class PebsEvent(PerfEvent):
    pebs_num = 0

    def __init__(
        self,
        name: str,
        comm: str,
        dso: str,
        symbol: str,
        raw_buf: bytes,
        ev_type: int = EVTYPE_PEBS,
    ) -> None:
        super().__init__(name, comm, dso, symbol, raw_buf, ev_type)
        self._take_words("flags ip ax bx cx dx si di bp sp", raw_buf, 0)
        PebsEvent.pebs_num += 1


class PebsNHM(PebsEvent):
    """Adds the load's status, address, data source and latency."""

    pebs_nhm_num = 0

    def __init__(
        self,
        name: str,
        comm: str,
        dso: str,
        symbol: str,
        raw_buf: bytes,
        ev_type: int = EVTYPE_PEBS_LL,
    ) -> None:
        super().__init__(name, comm, dso, symbol, raw_buf, ev_type)
        self._take_words("status dla dse lat", raw_buf, _PEBS_SIZE)
        PebsNHM.pebs_nhm_num += 1


def create_event(name: str, comm: str, dso: str, symbol: str, raw_buf: bytes) -> PerfEvent:
    classes: dict[int, type[PerfEvent]] = {_PEBS_SIZE: PebsEvent, _PEBS_WITH_LATENCY_SIZE: PebsNHM}
    return classes.get(len(raw_buf), PerfEvent)(name, comm, dso, symbol, raw_buf)
