"""Which names belong to one person.

Facts are filed under the alias that they were sent with, and stay there. A person is the set of aliases that links
join at some point in time, so a merge moves nothing and can be undone. Names, birth dates and beds never link.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from wardwire.timeline.facts import Alias
from wardwire.timeline.instants import NEVER, Instant

# HL7 table 0203. These name an account, visit, policy or document: families share them, and clerks fill them
# with placeholders. They can be used to look a patient up, and never join two records.
_NOT_IDENTIFYING = frozenset(
    {
        *("SS", "SSN", "SB", "DL", "PPN", "BC"),
        *("AN", "ANC", "AND", "ANT", "VN", "PLAC", "FILL", "ACSN", "SID"),
        *("MA", "MB", "MC", "MCD", "MCR", "SN", "HC", "GN", "GI"),
        *("BA", "AM", "DI", "DS", "MS", "VS", "EN", "XX", "NPI", "PRN", "DN", "MD"),
    }
)
_RECORD_NUMBERS = frozenset({"MR", "MRN"})
_SSN_AUTHORITIES = frozenset(
    {"ssn", "ssa", "usssa", "ss", "http://hl7.org/fhir/sid/us-ssn", "urn:oid:2.16.840.1.113883.4.1"}
)


class AsOf(NamedTuple):
    """A point of view: what was known by `time`, from journal entries up to `seq`."""

    time: Instant = NEVER
    seq: int = 2**62


EVERYTHING = AsOf()


class Identifier(Struct, frozen=True):
    alias: Alias
    type: str = ""
    issuer: str = ""  # the authority's OID, or the server's URL, where the sender gave one beside a short name

    @property
    def is_ssn(self) -> bool:
        return (
            self.type in ("SS", "SSN", "SB")
            or self.alias.authority.lower() in _SSN_AUTHORITIES
            or self.issuer in _SSN_AUTHORITIES
        )

    @property
    def identifies(self) -> bool:
        return self.type not in _NOT_IDENTIFYING and not self.is_ssn


class Change(Struct, frozen=True):
    """What a message says of another record (MRG, Patient.link), relative to the patient that it is about.

    stands_alone: a Patient resource has no replaced-by link, which undoes one that it had before.
    """

    kind: Literal["merge", "merge_into", "unmerge", "move", "stands_alone"]
    others: tuple[Identifier, ...] = ()
    visit: str = ""
    account: str = ""
    new_visit: str = ""


class Link(Struct, frozen=True, omit_defaults=True):
    """same: sent together. merge: `alias` is retired into `to`. move: a visit or account of `alias` goes to `to`.
    mention: `alias` does not identify, and was sent for `to`. disputed: sent together, and not believed."""

    kind: Literal["same", "merge", "unmerge", "move", "mention", "disputed"]
    alias: Alias
    to: Alias
    known_at: Instant
    seq: int
    stated_at: Instant  # the sender's own time, which orders a merge and its undo however they arrive
    visit: str = ""
    account: str = ""
    new_visit: str = ""
    self_declared: bool = False  # a merge that the retired record itself stated, and so can take back

    @property
    def joins(self) -> bool:
        return self.kind not in ("mention", "disputed")


class Person(Struct, frozen=True):
    """`identifiers` are in order of preference; the first is the one shown."""

    identifiers: tuple[Identifier, ...]
    aliases: frozenset[Alias]
    retired: frozenset[Alias] = frozenset()

    @property
    def name(self) -> Alias:
        return self.identifiers[0].alias


class Register:
    """The identifiers and links of some patients, and the people that they make."""

    def __init__(self, priority: Sequence[str] = ()) -> None:
        self._priority = {authority: rank for rank, authority in enumerate(priority)}
        self.identifiers: dict[Alias, Identifier] = {}
        self._links: defaultdict[Alias, list[Link]] = defaultdict(list)
        self._people: dict[Alias, tuple[AsOf, Person]] = {}

    def without_links(self) -> "Register":
        bare = Register(list(self._priority))
        bare.identifiers = self.identifiers
        return bare

    def add(self, link: Link) -> None:
        self._links[link.to].append(link)
        if link.joins:
            if link.alias != link.to:
                self._links[link.alias].append(link)
            for alias in self.relatives(link.to):
                self._people.pop(alias, None)

    def note(self, identifier: Identifier) -> None:
        self.identifiers[identifier.alias] = identifier
        for alias in self.relatives(identifier.alias):
            self._people.pop(alias, None)

    def links_at(self, alias: Alias) -> Sequence[Link]:
        return self._links.get(alias, ())

    def preference(self, identifier: Identifier) -> tuple[bool, bool, int, bool, bool]:
        alias = identifier.alias
        rank = self._priority.get(alias.authority, len(self._priority))
        return identifier.is_ssn, alias.is_resource, rank, identifier.type not in _RECORD_NUMBERS, not alias.authority

    def relatives(self, alias: Alias) -> set[Alias]:
        """Every alias that was ever joined to this one, by any kind of link. Only they can hold its facts."""
        if alias not in self._links:
            return {alias}
        return _reach([alias], lambda at: (link for link in self.links_at(at) if link.joins))

    def links(self, alias: Alias, as_of: AsOf = EVERYTHING) -> list[Link]:
        """The links among an alias's relatives that were known at a point, in the order that they were stated."""
        found = dict.fromkeys(
            link
            for relative in sorted(self.relatives(alias))
            for link in self.links_at(relative)
            if link.joins and link.known_at <= as_of.time and link.seq <= as_of.seq
        )
        return sorted(found, key=lambda link: (link.stated_at, link.seq))

    def person(self, alias: Alias, as_of: AsOf = EVERYTHING) -> Person:
        settled = self._people.get(alias)
        if settled and settled[0].time <= as_of.time and settled[0].seq <= as_of.seq:
            return settled[1]
        links, every = self.links(alias, as_of), self.links(alias)
        person = self._person(alias, links)
        if len(links) == len(every):
            last = AsOf(max((k.known_at for k in links), default=-NEVER), max((k.seq for k in links), default=0))
            self._people[alias] = last, person
        return person

    def _person(self, alias: Alias, links: list[Link]) -> Person:
        same: list[Link] = []
        merges: list[Link] = []
        for link in links:
            if link.kind == "same":
                same.append(link)
            elif link.kind == "merge":
                merges.append(link)
            elif link.kind == "unmerge":
                pair = {link.alias, link.to}
                same = [old for old in same if {old.alias, old.to} != pair]
                one, other = _joined(link.alias, same), _joined(link.to, same)
                merges = [old for old in merges if not _bridges(old, one, other)]
        aliases = _joined(alias, same + merges)
        retired = _retired(aliases, same, [merge for merge in merges if merge.alias in aliases])
        # Among equals, the name that was known first stays the one shown.
        named = dict.fromkeys(at for link in same + merges for at in (link.to, link.alias) if at in aliases) or [alias]
        identifiers = [self.identifiers.get(at) or Identifier(at) for at in named]
        identifiers.sort(key=lambda it: (it.alias.is_resource, it.alias in retired, self.preference(it)))
        return Person(tuple(identifiers), frozenset(aliases), frozenset(retired))


def _retired(aliases: set[Alias], same: list[Link], merges: list[Link]) -> set[Alias]:
    """All but the names of the surviving record."""
    survivors: dict[Alias, Alias] = {}
    for number, merge in enumerate(merges):
        was_survivor = merge.alias in _joined(survivors.get(merge.alias, merge.alias), same)
        closes_cycle = merge.to in _joined(merge.alias, same + merges[:number])
        # When a survivor is merged back into a record that it absorbed, the latest word stands.
        survivor = merge.to if closes_cycle and was_survivor else survivors.get(merge.to, merge.to)
        survivors |= dict.fromkeys(_joined(merge.to, same + merges[: number + 1]), survivor)
    if not merges:
        return set()
    survivor = survivors[merges[-1].to]
    return (aliases - _joined(survivor, same)) | {merge.alias for merge in merges} - {survivor}


def _bridges(link: Link, one: set[Alias], other: set[Alias]) -> bool:
    return (link.alias in one and link.to in other) or (link.alias in other and link.to in one)


def _joined(alias: Alias, links: list[Link]) -> set[Alias]:
    return _reach([alias], lambda at: (link for link in links if at in (link.alias, link.to)))


def _reach(frontier: list[Alias], links_at: Callable[[Alias], Iterable[Link]]) -> set[Alias]:
    reached = set(frontier)
    while frontier:
        for link in links_at(frontier.pop()):
            for end in (link.alias, link.to):
                if end not in reached:
                    reached.add(end)
                    frontier.append(end)
    return reached
