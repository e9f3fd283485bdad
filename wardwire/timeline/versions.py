"""From every version of a patient's facts to the current ones.

Versions are put in the order that their source made them, so the outcome does not depend on arrival order.
A FHIR resource is a whole snapshot, and its last version stands. An HL7 segment says only what it mentions,
so its versions are laid over one another.
"""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from wardwire.timeline.facts import Fact
from wardwire.timeline.instants import DAWN, iso

# Breaks ties between versions of a result that carry the same time.
_MATURITY = {"pending": 0, "preliminary": 1, "unknown": 2, "confirmed": 3, "final": 4, "corrected": 5}
_FIRST_HAND = frozenset({"pending", "preliminary", "unknown", "final"})
# For each status that is not yet verified, those that it cannot replace, however late it is.
_OUTRANKS = {
    "pending": ("preliminary", "unknown", "final", "corrected"),
    "preliminary": ("final", "corrected"),
    "unknown": ("final", "corrected"),
}
_UNVERIFIED = _OUTRANKS.keys()


def revision_order(fact: Fact) -> tuple[int, ...]:
    maturity = _MATURITY.get(fact.status, 6) if fact.kind == "observation" else 0
    # Registration speaks for the patient. The PID of any other message only fills gaps.
    is_first_hand = "restated" not in fact.flags
    is_here = "elsewhere" not in fact.flags
    stated = is_first_hand, fact.revised_at, fact.revision, maturity, fact.entry, is_here, -fact.moves_later
    return *stated, fact.seq, fact.known_at


def threads(versions: Iterable[Fact]) -> list[list[Fact]]:
    """Sort versions into one list for each thing that they describe, oldest first."""
    by_key: defaultdict[str, list[Fact]] = defaultdict(list)
    orders: list[Fact] = []
    for fact in versions:
        if fact.kind == "order" and not fact.is_resource:
            orders.append(fact)
        elif fact.kind == "encounter" and not fact.is_resource:
            # By the number that the visit has now, since an A50 or A42 can change it.
            by_key[f"visit|{fact.encounter or ''}"].append(fact)
        else:
            by_key[fact.key].append(fact)
    found = _order_threads(sorted(orders, key=revision_order))
    for group in by_key.values():
        if len(group) == 1:
            found.append(group)
            continue
        group.sort(key=revision_order)
        if group[0].kind == "observation" and not group[0].is_resource:
            found += _result_threads(group)
        elif group[0].kind == "encounter" and not group[0].is_resource and not group[0].encounter:
            found += _unnumbered_visits(group)
        else:
            found.append(group)
    return found


def current(thread: list[Fact]) -> list[Fact]:
    """The facts that a thread states now, withdrawn or not: one, or the parts of one resource."""
    if len(thread) == 1 and "elsewhere" not in thread[0].flags:
        return thread
    if thread[-1].is_resource:
        last = _latest_result(thread) if thread[-1].kind == "observation" else thread[-1]
        if "elsewhere" in last.flags:  # its last version is about another patient
            return [replace(last, status="withdrawn")]
        parts = {fact.part: fact for fact in thread if revision_order(fact) == revision_order(last)}
        return [_first_statement(part, thread) for part in parts.values()]
    if thread[-1].kind == "observation":
        return [_latest_result(thread)]
    return [overlay(thread)]


def _latest_result(thread: list[Fact]) -> Fact:
    latest = thread[0]
    finals = {_said(latest)} if latest.status == "final" else set()
    for fact in thread[1:]:
        if fact.status == "confirmed":
            # OBX-11 U: the preliminary value is now final, and is not sent again.
            if latest.status in ("preliminary", "unknown"):
                latest = replace(latest, status="final", known_at=max(latest.known_at, fact.known_at))
        elif fact.status in _UNVERIFIED and latest.status in _OUTRANKS[fact.status]:
            pass
        elif "no_result_time" in fact.flags and latest.status in ("corrected", "withdrawn") and _said(fact) in finals:
            pass  # an engine replayed the old final under a new MSH-7
        elif not fact.is_resource and fact.status == latest.status and _said(fact) == _said(latest):
            latest = min(latest, fact, key=_arrival_order)
        elif "time_of_message" in fact.flags and not fact.is_resource:
            latest = replace(fact, observed_at=latest.observed_at)
        else:
            latest = fact
        if fact.status == "final":
            finals.add(_said(fact))
    return latest


def _said(fact: Fact) -> tuple[object, ...]:
    return fact.value, fact.comparator, fact.text, fact.term.units, fact.observed_at


def _arrival_order(fact: Fact) -> tuple[int, int]:
    return fact.known_at, fact.seq


def _first_statement(fact: Fact, thread: list[Fact]) -> Fact:
    """A resource that comes again unchanged, as in another page of a search, has been known since the first time."""
    for old in thread:
        if (
            _arrival_order(old) < _arrival_order(fact)
            and old.revised_at == fact.revised_at
            and replace(old, known_at=fact.known_at, seq=fact.seq, entry=fact.entry, flags=fact.flags) == fact
        ):
            return old
    return fact


def _result_threads(group: list[Fact]) -> list[list[Fact]]:
    """Monitors and some labs reuse an order number, so two first-hand values at two times are two results."""
    by_time: defaultdict[int, list[Fact]] = defaultdict(list)
    for fact in group:
        by_time[fact.observed_at or 0].append(fact)
    if len(by_time) == 1:
        return [group]
    # A lab stamps OBX-14 anew when it verifies a value; the collection time then shows that it is the same one.
    verified = {fact.details.get("collected_at"): fact for fact in group if fact.status == "final"}
    results: dict[int, list[Fact]] = {}
    followers: list[tuple[int, list[Fact]]] = []
    for time, facts in by_time.items():
        collected_at = facts[0].details.get("collected_at")
        final = verified.get(collected_at) if collected_at else None
        if final and all(fact.status in _UNVERIFIED for fact in facts):
            followers.append((final.observed_at or 0, facts))
        elif any(fact.status in _FIRST_HAND and "time_of_message" not in fact.flags for fact in facts):
            results[time] = facts
        else:
            followers.append((time, facts))
    if not results:
        return [group]
    for time, facts in followers:
        nearest = time if time in results else min(results, key=lambda at: (abs(at - time), at))
        results[nearest] = sorted(results[nearest] + facts, key=revision_order)
    return list(results.values())


def _order_threads(versions: list[Fact]) -> list[list[Fact]]:
    """A placer names an order by one number and a filler by another, and a cancel may not repeat the test."""
    found: list[list[Fact]] = []
    by_number: defaultdict[tuple[str, str], list[list[Fact]]] = defaultdict(list)
    for fact in versions:
        numbers = [(role, sent) for role in ("placer", "filler") if (sent := fact.details.get(role))]
        numbers = numbers or [("key", fact.key)]
        candidates = {id(thread): thread for number in numbers for thread in by_number[number]}.values()
        matches = [thread for thread in candidates if _same_order(thread, fact)]
        if not matches:
            matches = [[]]
            found += matches
        for thread in matches:
            thread.append(fact)
            for number in numbers:
                if not any(known is thread for known in by_number[number]):
                    by_number[number].append(thread)
    return found


def _same_order(thread: list[Fact], fact: Fact) -> bool:
    # One filler number often covers all the orders on a tube.
    placer = fact.details.get("placer")
    if placer and any(old.details.get("placer", placer) != placer for old in thread):
        return False
    codes = {coding.code or coding.display for coding in fact.term.codings}
    earlier = {coding.code or coding.display for old in thread for coding in old.term.codings}
    return not codes or not earlier or bool(codes & earlier)


def _unnumbered_visits(group: list[Fact]) -> list[list[Fact]]:
    """Without visit numbers, each admission begins a new visit."""
    found: list[list[Fact]] = []
    for fact in group:
        if not found or ("admission" in fact.flags and any("admission" in old.flags for old in found[-1])):
            found.append([])
        found[-1].append(fact)
    return found


def overlay(thread: list[Fact]) -> Fact:
    """Lay versions over one another: an empty field says nothing, and an explicit null clears."""
    state = thread[0]
    for fact in thread[1:]:
        reopened = bool(fact.status) and fact.status != state.status and fact.ended_at is None
        keeps_time = fact.observed_at is None or ("time_of_message" in fact.flags and state.observed_at is not None)
        merged = replace(
            state,
            term=fact.term if fact.term.codings else state.term,
            status=fact.status or state.status,
            observed_at=state.observed_at if keeps_time else fact.observed_at,
            ended_at=None if reopened else _either(fact.ended_at, state.ended_at),
            value=fact.value if fact.value is not None else state.value,
            text=fact.text or state.text,
            encounter=fact.encounter or state.encounter,
            details={**state.details, **fact.details},
        )
        if (
            fact.kind == "encounter"
            and merged.details.get("location") != state.details.get("location")
            and state.details.get("location")
        ):
            merged.details["moved_at"] = fact.details.get("moved_at") or iso(
                fact.known_at if fact.revised_at == DAWN else fact.revised_at
            )
        elif "moved_at" in fact.details:  # to another bed on the same ward
            merged.details["moved_at"] = (
                state.details.get("moved_at") if state.details.get("location") else fact.details["moved_at"]
            )
        # Saying the same again changes nothing, not even the time from which it has been known.
        if merged != state:
            state = replace(
                merged,
                known_at=max(state.known_at, fact.known_at),
                revised_at=fact.revised_at,
                entry=fact.entry,
                seq=max(state.seq, fact.seq),
                flags=state.flags if keeps_time else fact.flags,
            )
    return state


def _either(new: int | None, old: int | None) -> int | None:
    return old if new is None else new
