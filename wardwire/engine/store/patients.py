"""Stored aliases and links, loaded a few patients at a time."""

from collections.abc import Iterable, Sequence

import msgspec
from sqlalchemy import Connection, bindparam, func, or_, select

from wardwire.engine.store import tables
from wardwire.engine.store.statements import ITEMS, AnyRow, insert_rows, select_in, upsert
from wardwire.timeline.facts import Alias
from wardwire.timeline.identity import Identifier, Link, Register

_BY_VALUE = select(tables.alias).where(tables.alias.c.value.in_(ITEMS))
_BY_ID = select(tables.alias).where(tables.alias.c.id.in_(ITEMS))
_LAST_ID = select(func.max(tables.alias.c.id))
_LINKS = (
    select(tables.link)
    .where(or_(tables.link.c.to_id.in_(ITEMS), tables.link.c.alias_id.in_(ITEMS) & tables.link.c.joins))
    .order_by(tables.link.c.id)
)
_LINK = msgspec.json.Decoder(Link)


class Patients:
    """A register that fills itself from the store. It lasts for one transaction."""

    def __init__(self, connection: Connection, priority: Sequence[str]) -> None:
        self.register = Register(priority)
        self.ids: dict[Alias, int] = {}
        self.aliases: dict[int, Alias] = {}
        self._connection = connection
        self._asked: set[Alias] = set()
        self._links: set[int] = set()

    def load(self, aliases: Iterable[Alias]) -> None:
        """These, and all their relatives."""
        wanted = set(aliases) - self._asked
        self._asked |= wanted
        rows = select_in(self._connection, _BY_VALUE, {alias.value for alias in wanted})
        self._take([row for row in rows if Alias(row.authority, row.value, row.source) in wanted])

    def load_ids(self, ids: Iterable[int]) -> None:
        self._take(select_in(self._connection, _BY_ID, set(ids) - self.aliases.keys()))

    def _take(self, rows: list[AnyRow]) -> None:
        links: dict[int, Link] = {}
        while rows := [row for row in rows if row.id not in self.aliases]:
            for row in rows:
                alias = Alias(row.authority, row.value, row.source)
                self._asked.add(alias)
                self.ids[alias], self.aliases[row.id] = row.id, alias
                if row.is_known:
                    self.register.identifiers[alias] = Identifier(alias, row.type, row.issuer)
            found = [
                it for it in select_in(self._connection, _LINKS, [row.id for row in rows]) if it.id not in self._links
            ]
            self._links.update(it.id for it in found)
            links |= {it.id: _LINK.decode(it.body) for it in found}
            ends = {end for it in found if it.joins for end in (it.alias_id, it.to_id)} - self.aliases.keys()
            rows = select_in(self._connection, _BY_ID, ends)
        for number in sorted(links):
            self.register.add(links[number])

    def save(self, identifiers: Iterable[Identifier], links: Sequence[Link]) -> None:
        """Store what was added to the register."""
        latest = {identifier.alias: identifier for identifier in identifiers}
        if new := [alias for alias in latest if alias not in self.ids]:
            for number, alias in enumerate(new, (self._connection.scalar(_LAST_ID) or 0) + 1):
                self.ids[alias], self.aliases[number] = number, alias
        rows = [
            {"id": self.ids[alias], "type": it.type, "issuer": it.issuer, "is_known": True}
            | msgspec.structs.asdict(alias)
            for alias, it in latest.items()
        ]
        upsert(self._connection, tables.alias, rows)
        linked = [(self.ids[it.alias], self.ids[it.to], it.joins, msgspec.json.encode(it)) for it in links]
        insert_rows(self._connection, tables.link, ["alias_id", "to_id", "joins", "body"], linked)

    def relative_ids(self, alias: Alias) -> list[int]:
        return [self.ids[relative] for relative in self.register.relatives(alias)]

    def find(self, name: str) -> list[Alias]:
        """One alias for each person who goes by AUTHORITY|ID, Patient/<id>, or a bare id."""
        values = {name, name.partition("|")[2], name.rpartition("|")[2], name.rpartition("Patient/")[2]}
        rows = [
            row
            for row in select_in(self._connection, _BY_VALUE, values)
            if name in (row.value, str(alias := Alias(row.authority, row.value, row.source)), f"{row.source}|{alias}")
        ]
        link = tables.link
        holders = select(link.c.to_id).where(link.c.alias_id == bindparam("id"), ~link.c.joins)
        has_facts = select(tables.fact.c.id).where(tables.fact.c.alias_id == bindparam("id")).limit(1)
        ids: list[int] = []
        for row in rows:
            self.load_ids([row.id])
            stands_for_itself = len(self.relative_ids(self.aliases[row.id])) > 1 or self._connection.scalar(
                has_facts, {"id": row.id}
            )
            ids += [row.id] if stands_for_itself else self._connection.scalars(holders, {"id": row.id})
        self.load_ids(ids)
        people = {self.register.person(self.aliases[number]).name: self.aliases[number] for number in reversed(ids)}
        return sorted(people.values())
