"""A million messages through one `wardwire serve`: its memory along the way, and the console's pages at two sizes.

The wards have the same 2,000 patients throughout, so that each record grows too. The patient on the patient page is one
who came with the first 10,000 messages and got no more.
"""

import argparse
import json
import re
import statistics
import time

import httpx

from benchmarks.speed.listeners import running
from benchmarks.speed.senders import resident_mb, send, site_with_receivers
from benchmarks.speed.traffic import Traffic
from tests.processes import settled
from wardwire.engine.clock import wall_time
from wardwire.timeline.instants import DAY

_FIRST, _AT_ONCE, _VISITOR = 10_000, 10_000, 20_001


def page_milliseconds(url: str) -> dict[str, float]:
    def timed(path: str) -> float:
        started = time.perf_counter()
        http.get(path).raise_for_status()
        return 1000 * (time.perf_counter() - started)

    with httpx.Client(base_url=url, timeout=300) as http:
        who = f"GENHOSP|{700_000 + _VISITOR}"
        paths = {
            it or "overview": f"/{it}" for it in ("", "ward", "bench", "messages", "deliveries", "mappings", "models")
        }
        paths |= {"patient": f"/patient?id={who}", "search": f"/messages?q={who}", "message": "/messages/5000"}
        paths |= {"quarantine": "/messages?held=1", "by source": "/messages?source=LAB@GENHOSP", "metrics": "/metrics"}
        paths["result"] = re.search(r"/results/\w+", http.get(paths["patient"]).text)[0]
        return {name: round(statistics.median(timed(path) for _ in range(9)), 1) for name, path in paths.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=1_000_000)
    total, traffic, started = parser.parse_args().messages, Traffic(), time.monotonic()
    with site_with_receivers() as site, running(site, traffic) as server:
        visit = [traffic.admission(_VISITOR), *(traffic.result(_VISITOR) for _ in range(20))]
        # So that the bench's page is as full at the start as at the end.
        visit += [raw for it in range(30_005, 31_005, 20) for raw in (traffic.troponin(it), traffic.order(it))]
        send([server.mllp_port], visit + traffic.mixed(_FIRST - settled(site.folder)["received"] - len(visit)), 1)
        settled(site.folder)
        small, memory = page_milliseconds(server.url), {}
        for sent in range(_FIRST + _AT_ONCE, total + 1, _AT_ONCE):
            # Results are dated over the past two years, as they would be if this had taken that long.
            traffic.now, traffic.lateness = wall_time(), 30 * DAY + 700 * DAY * (total - sent) // total
            send([server.mllp_port], traffic.mixed(_AT_ONCE), 16)
            if sent % (total // 10) == 0:
                memory[sent] = resident_mb(server.process.pid)
        counts = settled(site.folder)
        large = page_milliseconds(server.url)
        figures = {name: counts[name] for name in ("received", "quarantined", "decisions")} | {
            "resident_mb": memory,
            "database_mb": (site.folder / "wardwire.db").stat().st_size >> 20,
            "page_ms": {name: (small[name], large[name]) for name in small},
            "worst_page_ratio": round(max(large[name] / small[name] for name in small), 2),
        }
    print(json.dumps({"simulated": True} | figures | {"seconds": round(time.monotonic() - started)}))
