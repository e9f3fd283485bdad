"""A patient's record, indexed once, and the features that it gives at any visit."""

import math
import re
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, tzinfo
from functools import lru_cache
from typing import TypeAlias

from wardwire.models.contract import Features, SparseArrays
from wardwire.models.distress import phenotype
from wardwire.models.distress.phenotype import WINDOW_DAYS, Mark
from wardwire.models.distress.vocabulary import COLUMN, GROUPS, HABITS, NAMES, PERSONAL, RACES, WINDOWS
from wardwire.timeline.facts import Fact
from wardwire.timeline.history import Timeline
from wardwire.timeline.instants import DAY, NEVER, Instant, from_datetime, to_datetime

# The outcome is made from these, so within 180 days they would give it away.
_LEAKY = frozenset({*(f"ccs:{it}" for it in (650, 651, 655, 657, 660, 661)), "ccs_procedure:218"})
_LEAKY_DRUGS = {"atc:N06A": "atc:N06", "atc:N05A": "atc:N05", "atc:N05B": "atc:N05"}
_FIRST_COLUMN = {group: COLUMN[f"{group}=3 months"] for group in GROUPS}
_PROBLEMS = {
    "problem:depression": (phenotype.DEPRESSION, re.compile(r"depress(?:ion|ed|ive)", re.IGNORECASE)),
    "problem:anxiety": (
        phenotype.ANXIETY,
        re.compile(r"anxiety|obsessive.compulsive|panic|post.?traumatic stress|\bptsd\b", re.IGNORECASE),
    ),
}
_PSYCHIATRIC = frozenset(
    _FIRST_COLUMN[it] for it in (*_PROBLEMS, "encounter:psychiatry", "ccs_procedure:218", "atc:N05", "atc:N06")
)
_RACES = {
    "white": "2106-3 w c white caucasian",
    "black": "2054-5 b aa black african",
    "asian": "2028-9 a asian",
    "multiracial": "m multiracial multiple",
}
_RACE_OF = {word: race for race, words in _RACES.items() for word in words.split()}
_UNSAID = frozenset({"", "u", "unk", "unknown", "asku", "declined", "refused", "unable", "patient"})
_THREE_MONTHS, _ONE_YEAR, _FIVE_YEARS = WINDOWS.values()
_NO_MARKS: list[str] = []
Moment = tuple[Instant, int]  # a time, and a journal entry
EVER = NEVER, 0


@lru_cache(maxsize=65536)
def _midnights(utc_day: int, zone: tzinfo) -> tuple[int, Instant, Instant]:
    """The zone's day at the start of a UTC day, and when the two days after that one begin."""
    today = to_datetime(utc_day * DAY).astimezone(zone).toordinal()
    return today, local_instant(today + 1, time(), zone), local_instant(today + 2, time(), zone)


@lru_cache(maxsize=16384)
def local_instant(day: int, at: time, zone: tzinfo) -> Instant:
    return from_datetime(datetime.combine(date.fromordinal(day), at, zone))


def day_of(instant: Instant, zone: tzinfo) -> int:
    today, tomorrow, after = _midnights(instant // DAY, zone)
    return today + (instant >= tomorrow) + (instant >= after)


def first_known(fact: Fact) -> Moment:
    return fact.first_known_at, fact.seq


def _word(text: str | None) -> str:
    return re.split(r"[ /,]", (text or "").lower())[0]


def race_of(patient: Fact | None) -> str | None:
    word = _word(patient.details.get("race") if patient else None)
    return None if word in _UNSAID else _RACE_OF.get(word, "other")


@lru_cache(maxsize=65536)
def _coded(groups: frozenset[str]) -> tuple[list[tuple[int, bool]], list[str]]:
    """Each group's first column with whether it is leaky; and the phenotype's groups."""
    leaky = _LEAKY | {wider for group, wider in _LEAKY_DRUGS.items() if group in groups}
    return [(_FIRST_COLUMN[it], it in leaky) for it in groups if it in _FIRST_COLUMN], sorted(groups & phenotype.GROUPS)


# When it happened and was first known, its day, its group's first column, and whether it is leaky.
_Entry: TypeAlias = tuple[Instant, Moment, int, int, bool, Fact]


class Record:
    def __init__(self, timeline: Timeline, zone: tzinfo, specialty: Callable[[Fact], str | None]) -> None:
        # The timeline holds its record, so holding the timeline would leave both to the garbage collector.
        self._facts, self._patient, self._zone = timeline.facts, timeline.patient, zone
        self._entries: list[_Entry] = []
        self._habits: list[Fact] = []
        self._marks: list[tuple[Instant, Moment, Mark]] = []
        for fact in timeline.facts:
            at, marks = fact.observed_at, _NO_MARKS
            if fact.concept in HABITS and fact.text in HABITS[fact.concept]:
                self._habits.append(fact)
            if at is None or fact.status in ("planned", "provisional") or fact.kind in ("observation", "appointment"):
                continue
            if fact.kind == "encounter":
                columns = [(_FIRST_COLUMN[f"encounter:{name}"], False)] if (name := specialty(fact)) else []
            elif fact.details.get("role") == "problem-list":
                listed = (
                    name
                    for name, (group, words) in _PROBLEMS.items()
                    if group in fact.groups or (not fact.groups and words.search(fact.term.display))
                )
                columns = [(_FIRST_COLUMN[name], False) for name in listed]
            elif fact.kind == "order" and fact.term.domain != "drug":
                continue
            else:
                columns, marks = _coded(fact.groups)
            known, day = first_known(fact), day_of(at, zone)
            for column, is_leaky in columns:
                self._entries.append((at, known, day, column, is_leaky, fact))
            for group in marks:
                self._marks.append((at, known, Mark(day, group)))
        self._personal: list[float] | None = None

    def has_distress(self, start: Instant) -> bool:
        day = day_of(start, self._zone)
        return bool(self._marks) and phenotype.is_met(
            [it[2] for it in self._marks], day - WINDOW_DAYS, day + WINDOW_DAYS
        )

    def had_distress(self, start: Instant, known: Moment) -> bool:
        before = [mark for at, since, mark in self._marks if at < start and since <= known]
        return bool(before) and phenotype.is_met(before, (day := day_of(start, self._zone)) - WINDOW_DAYS, day)

    def has_psychiatric_history(self, start: Instant) -> bool:
        """If not, distress at this visit is new."""
        if any(column in _PSYCHIATRIC for at, _, _, column, _, _ in self._entries if at < start):
            return True
        before = [mark for at, _, mark in self._marks if at < start]
        return bool(before) and phenotype.is_met(before, before[0].day, before[-1].day)

    def days_of_history(self, start: Instant, known: Moment) -> int:
        first = next(
            (
                it
                for it in self._facts
                if it.observed_at is not None and (it.kind == "encounter" or it.groups) and first_known(it) <= known
            ),
            None,
        )
        return day_of(start, self._zone) - day_of(first.observed_at or start, self._zone) if first else 0

    def features(
        self,
        start: Instant,
        known: Moment,
        age: float | None,
        areas: Mapping[str, tuple[float, float]],
        *,
        use_race: bool,
    ) -> Features:
        """From what happened before `start` and was known by `known`."""
        day, columns, basis = day_of(start, self._zone), set[int](), []
        for at, since, its_day, column, is_leaky, fact in self._entries:
            if at >= start:
                break
            ago = day - its_day
            if ago <= _FIVE_YEARS and since <= known and not (is_leaky and ago <= WINDOW_DAYS):
                columns.add(column + 2)
                if ago <= _ONE_YEAR:
                    columns.add(column + 1)
                    if ago <= _THREE_MONTHS:
                        columns.add(column)
                basis.append(fact)
        habits = [it for it in self._habits if (it.observed_at or start) < start and first_known(it) <= known]
        columns.update([COLUMN[it.concept or ""] for it in habits])
        self._personal = self._personal or _personal(self._patient, areas, use_race=use_race)
        values = [math.nan if age is None else age / 10, *self._personal]
        arrays = SparseArrays(len(NAMES), [*sorted(columns), *_STATED], [1.0] * len(columns) + values)
        return Features(arrays, [*filter(None, [self._patient]), *habits, *basis])


_STATED = [COLUMN[name] for name in PERSONAL if name not in HABITS]


def _personal(patient: Fact | None, areas: Mapping[str, tuple[float, float]], *, use_race: bool) -> list[float]:
    details = patient.details if patient else {}
    race = race_of(patient) if use_race else None
    sex, ethnicity, marital = details.get("sex"), _word(details.get("ethnicity")), _word(details.get("marital_status"))
    return [
        *areas.get((details.get("zip") or "")[:5], (math.nan, math.nan)),
        sex == "female" if sex in ("male", "female") else math.nan,
        *(math.nan if race is None else race == it for it in RACES),
        math.nan if ethnicity in _UNSAID or not use_race else ethnicity in ("h", "2135-2", "hispanic", "latino"),
        math.nan if marital in _UNSAID else marital not in ("m", "married", "t", "p", "c", "g", "domestic"),
    ]
