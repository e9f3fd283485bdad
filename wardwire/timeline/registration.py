"""Deciding whose chart a message belongs in, and which links it adds."""

from typing import Literal

from msgspec import Struct

from wardwire.timeline.facts import Alias
from wardwire.timeline.identity import AsOf, Change, Identifier, Link, Register
from wardwire.timeline.instants import DAWN, Instant
from wardwire.timeline.reading import Chart, Refusal


class Registration(Struct):
    alias: Alias  # where the chart's facts are filed
    identifiers: list[Identifier] = []  # those seen for the first time
    links: list[Link] = []


def register_chart(register: Register, chart: Chart, as_of: AsOf, stated_at: Instant) -> Registration:
    """Add a chart's identifiers and links to the register; or raise Refusal, and leave the register as it was."""
    if not chart.identifiers:
        raise Refusal("identity", "it names no patient, and only a site can find one by its specimen", chart.place)
    if len(chart.identifiers) == 1 and not chart.changes:
        only = chart.identifiers[0]
        if register.identifiers.get(only.alias) == only:
            return Registration(only.alias)
    return _Clerk(register, as_of, stated_at).register(
        chart, DAWN if as_of.time != chart.known_at else chart.changed_at
    )


def qualified(identifier: Identifier) -> Identifier:
    """The name that an identifier goes by when another issuer has already used its short name."""
    alias = identifier.alias
    if alias.is_resource:
        return Identifier(Alias("Patient", alias.value, identifier.issuer), identifier.type)
    return Identifier(Alias(identifier.issuer, alias.value), identifier.type)


class _Clerk:
    def __init__(self, register: Register, as_of: AsOf, stated_at: Instant) -> None:
        self._register = register
        self._as_of = as_of
        self._stated_at = stated_at
        self._new: list[Identifier] = []
        self._links: list[Link] = []

    def register(self, chart: Chart, changes_known_at: Instant) -> Registration:
        sent = self._ranked(chart.identifiers)
        names = [identifier for identifier in sent if identifier.identifies] or sent[:1]
        if names[0].is_ssn:
            raise Refusal("identity", "the patient has no identifier but a social security number", chart.place)
        changes = [(change, self._ranked(change.others)) for change in chart.changes]
        # What the message itself merges or separates is not in conflict with it.
        spoken_for = {
            alias
            for change, others in changes
            if change.kind != "move"
            for other in others
            for alias in self._register.person(other.alias).aliases
        }
        retiring = {other.alias for change, others in changes if change.kind == "merge" for other in others}
        main = min(names, key=lambda it: it.alias in retiring or it.alias in self._register.person(it.alias).retired)
        verdicts = self._judge(main, [it for it in names if it is not main], spoken_for, chart.place)

        self._note(main)
        for identifier, kind in verdicts:
            self._note(identifier)
            if identifier.alias not in self._register.person(main.alias, self._as_of).aliases:
                self._link_once(kind, identifier.alias, main.alias)
        for identifier in sent:
            if identifier not in names:
                self._note(identifier)
                self._link_once("mention", identifier.alias, main.alias)
        self._as_of = self._as_of._replace(time=max(self._as_of.time, changes_known_at))
        for change, others in changes:
            self._apply(change, others, names, main)
        # A resource keeps its facts under its own id, which is how other resources refer to it.
        home = next((it for it in names if it.alias.is_resource), main)
        return Registration(home.alias, self._new, self._links)

    def _ranked(self, identifiers: list[Identifier] | tuple[Identifier, ...]) -> list[Identifier]:
        distinct: dict[Alias, Identifier] = {}
        for identifier in identifiers:
            known = self._register.identifiers.get(identifier.alias)
            if known and known.issuer and identifier.issuer and known.issuer != identifier.issuer:
                identifier = qualified(identifier)
            distinct.setdefault(identifier.alias, identifier)
        return sorted(distinct.values(), key=self._register.preference)

    def _judge(
        self, main: Identifier, others: list[Identifier], spoken_for: set[Alias], place: str
    ) -> list[tuple[Identifier, Literal["same", "disputed"]]]:
        """Whether each further identifier is the same person's. Two numbers from one authority are two people."""
        known = self._register.identifiers
        ours = set(self._register.person(main.alias).aliases) | {main.alias}
        vouched = {main.alias, *(other.alias for other in others)}
        verdicts: list[tuple[Identifier, Literal["same", "disputed"]]] = []
        for other in others:
            theirs = self._register.person(other.alias).aliases
            if other.alias not in ours and other.alias in spoken_for:
                continue
            if other.alias not in ours and other.alias in known:
                clashes = _authorities(ours) & _authorities(theirs)
                if other.alias.is_resource:
                    if _authorities(theirs) and not theirs & vouched - {other.alias}:
                        raise Refusal("identity", "this Patient id is known with other identifiers only", place)
                    clashes = clashes if main.alias in known else set()
                elif main.alias not in known and _authority(main.alias) == _authority(other.alias):
                    clashes = set()
                if clashes and (other.alias.is_resource or _authority(other.alias) in clashes):
                    issuers = " and ".join(sorted(authority or source for authority, source in clashes))
                    raise Refusal("identity", f"its identifiers belong to two different patients of {issuers}", place)
                if clashes or self._was_separated(ours, theirs):
                    verdicts.append((other, "disputed"))
                    continue
            ours |= theirs
            verdicts.append((other, "same"))
        return verdicts

    def _was_separated(self, ours: set[Alias], theirs: frozenset[Alias]) -> bool:
        return any(
            link.kind == "unmerge" and (link.alias in theirs or link.to in theirs)
            for alias in ours
            for link in self._register.links_at(alias)
        )

    def _apply(self, change: Change, others: list[Identifier], names: list[Identifier], main: Identifier) -> None:
        others = [other for other in others if other.identifies]
        if change.kind == "stands_alone":
            self._undo_own_merges(names)
            return
        if change.kind == "move":
            donor = others[0] if others else main
            self._note(donor)
            self._link("move", donor.alias, main.alias, change)
            return
        # MRG often lists, beside the retired number, identifiers that the two records share.
        own = {name.alias for name in names}
        for other in [other for other in others if other.alias not in own] or others:
            counterpart = next(
                (it for it in names if _authority(it.alias) == _authority(other.alias) and it.alias != other.alias),
                main,
            )
            if counterpart.alias == other.alias:
                continue
            self._note(other)
            if change.kind == "merge_into":
                self._link("merge", counterpart.alias, other.alias, self_declared=True)
            else:
                self._link(change.kind, other.alias, counterpart.alias)

    def _undo_own_merges(self, names: list[Identifier]) -> None:
        for name in names:
            for link in list(self._register.links_at(name.alias)):
                is_own = link.self_declared and link.alias == name.alias
                if is_own and link.to in self._register.person(name.alias).aliases:
                    self._link("unmerge", link.alias, link.to)

    def _note(self, identifier: Identifier) -> None:
        known = self._register.identifiers.get(identifier.alias)
        if known is not None:
            identifier = Identifier(known.alias, known.type or identifier.type, known.issuer or identifier.issuer)
        if identifier != known:
            self._register.note(identifier)
            self._new.append(identifier)

    def _link_once(self, kind: Literal["same", "mention", "disputed"], alias: Alias, to: Alias) -> None:
        if kind == "same" or not any(old.kind == kind and old.alias == alias for old in self._register.links_at(to)):
            self._link(kind, alias, to)

    def _link(
        self,
        kind: Literal["same", "merge", "unmerge", "move", "mention", "disputed"],
        alias: Alias,
        to: Alias,
        moved: Change = Change("move"),  # noqa: B008 (frozen)
        *,
        self_declared: bool = False,
    ) -> None:
        what = moved.visit, moved.account, moved.new_visit
        link = Link(kind, alias, to, self._as_of.time, self._as_of.seq, self._stated_at, *what, self_declared)
        self._register.add(link)
        self._links.append(link)


def _authority(alias: Alias) -> tuple[str, str]:
    return alias.authority, alias.source


def _authorities(aliases: set[Alias] | frozenset[Alias]) -> set[tuple[str, str]]:
    return {_authority(alias) for alias in aliases if not alias.is_resource}
