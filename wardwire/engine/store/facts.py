"""Stored facts. A row holds what was sent; concepts are attached when it is read, under any version of the maps."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from sqlalchemy import BindParameter, Connection, bindparam, delete, func, select, union

from wardwire.engine.store import tables, tubes
from wardwire.engine.store.patients import Patients
from wardwire.engine.store.statements import ITEMS, AnyRow, insert_rows, query, select_in, upsert
from wardwire.mappings.mapper import Mapper
from wardwire.models.contract import Inputs, Model
from wardwire.timeline.facts import NO_TERM, NOBODY, Alias, Fact, Term
from wardwire.timeline.history import History
from wardwire.timeline.instants import DAWN, NEVER, Instant
from wardwire.timeline.reading import Referent

_ALIASES: BindParameter[Any] = bindparam("aliases", expanding=True)
_FACT, _TERM, _REFERENT = msgspec.json.Decoder(Fact), msgspec.json.Decoder(Term), msgspec.json.Decoder(Referent)
_FACTS = msgspec.json.Decoder(list[Fact])
_encode = msgspec.json.Encoder().encode

_DOMAINS = {"encounter": "encounter", "appointment": "visit"}
_fact = tables.fact.c
_VERSIONS = select(_fact.alias_id, _fact.term_id, _fact.body).order_by(_fact.id)
_ALL = _VERSIONS.where(_fact.alias_id.in_(_ALIASES))
_KEYED = _ALL.add_columns(_fact.key)
_BETWEEN = _ALL.where(_fact.observed_at.between(bindparam("since"), bindparam("until")) | (_fact.observed_at == NEVER))
_BY_KEY = _VERSIONS.where(_fact.key.in_(ITEMS))
_HOLDERS = select(_fact.key, _fact.alias_id).where(_fact.key.in_(ITEMS)).distinct()
_NEWER_TERMS = select(tables.term.c.id, tables.term.c.body).where(tables.term.c.id > bindparam("after"))
_REFERENTS = select(tables.referent.c.body).where(tables.referent.c.key.in_(ITEMS))
_WAITING = select(tables.waiting).where(tables.waiting.c.referent_key.in_(ITEMS))


def _terms(name: str) -> Any:
    # Written into the statement: a site may have more of them than a statement can have parameters.
    return _fact.term_id.in_(bindparam(name, expanding=True, literal_execute=True))


# Every version of each fact that has a wanted one, since a correction can change a code or a time.
_WANTED = _ALL.where(
    _fact.key.in_(
        union(
            select(_fact.key).where(
                _fact.alias_id.in_(_ALIASES), _terms("recent"), _fact.observed_at >= bindparam("since")
            ),
            select(_fact.key).where(_fact.alias_id.in_(_ALIASES), _terms("lasting")),
        )
    )
)


class _Selection(NamedTuple):
    recent: tuple[int, ...] = ()
    lasting: tuple[int, ...] = ()
    through: int = 0


class Facts:
    """Holds the site's terms, which never change. After a rollback it may hold some too many, so make a new one."""

    def __init__(self) -> None:
        self.terms: dict[int, Term] = {}
        self.ids: dict[Term, int] = {}
        self._selections: dict[tuple[str, Inputs], _Selection] = {}

    def refresh(self, connection: Connection) -> None:
        for number, body in query(connection, _NEWER_TERMS, after=len(self.terms)):
            self.terms[number] = term = _TERM.decode(body)
            self.ids[term] = number

    def add(self, connection: Connection, facts: Sequence[Fact], ids: Mapping[Alias, int]) -> None:
        if not self.ids.keys() >= {fact.term for fact in facts}:
            self.refresh(connection)
            rows = []
            for term in dict.fromkeys(fact.term for fact in facts if fact.term not in self.ids):
                self.ids[term] = number = len(self.terms) + 1
                self.terms[number], body = term, _encode(term)
                rows.append((number, hashlib.sha256(body).digest()[:20], body))
            insert_rows(connection, tables.term, ["id", "digest", "body"], rows)
        versions = [
            (
                ids[fact.alias],
                self.ids[fact.term],
                NEVER if fact.observed_at is None else fact.observed_at,
                fact.key,
                fact.seq,
                _encode(replace(fact, term=NO_TERM, alias=NOBODY)),
            )
            for fact in facts
        ]
        insert_rows(connection, tables.fact, ["alias_id", "term_id", "observed_at", "key", "seq", "body"], versions)
        keep_waiting(connection, facts)
        tubes.add(connection, facts, ids)

    def history(
        self,
        connection: Connection,
        patients: Patients,
        alias: Alias,
        mapper: Mapper,
        inputs: Inputs | None = None,
        now: Instant = DAWN,
    ) -> History:
        """All of a patient's facts, or only those that a model can use from `now` on."""
        self.refresh(connection)
        aliases = patients.relative_ids(alias)
        if inputs is None:
            rows = query(connection, _ALL, aliases=aliases)
        else:
            wanted = self._select(mapper, inputs)
            rows = query(
                connection,
                _WANTED,
                aliases=aliases,
                since=now - inputs.lookback,
                recent=wanted.recent,
                lasting=wanted.lasting,
            )
        return History(alias, patients.register, self._decode(rows, patients), mapper)

    def histories(
        self,
        connection: Connection,
        patients: Patients,
        aliases: Sequence[Alias],
        mapper: Mapper,
        inputs: Inputs | None,
    ) -> Iterator[History]:
        """Of several patients in one query, from the beginning."""
        owner = {number: alias for alias in aliases for number in patients.relative_ids(alias)}
        rows = query(connection, _KEYED, aliases=list(owner))
        if inputs is not None:
            wanted = self._select(mapper, inputs)
            terms = {*wanted.recent, *wanted.lasting}
            keys = {key for _, term_id, _, key in rows if term_id in terms}
            rows = [row for row in rows if row[3] in keys]
        versions: dict[Alias, list[Fact]] = {alias: [] for alias in aliases}
        for row, fact in zip(rows, self._decode(rows, patients), strict=True):
            versions[owner[row[0]]].append(fact)
        return (History(alias, patients.register, facts, mapper) for alias, facts in versions.items())

    def since(
        self,
        connection: Connection,
        patients: Patients,
        alias: Alias,
        mapper: Mapper,
        time: Instant,
        until: Instant = NEVER,
    ) -> History:
        """The patient, and all that has happened to them since a time."""
        self.refresh(connection)
        rows = query(connection, _BETWEEN, aliases=patients.relative_ids(alias), since=time, until=until)
        return History(alias, patients.register, self._decode(rows, patients), mapper)

    def _select(self, mapper: Mapper, inputs: Inputs) -> _Selection:
        selection = self._selections.setdefault((mapper.version, inputs), _Selection())
        if selection.through == len(self.terms):
            return selection
        recent, lasting = list(selection.recent), list(selection.lasting)
        for number in range(selection.through + 1, len(self.terms) + 1):
            term = self.terms[number]
            names = mapper.meaning(term).names
            if (
                term.domain in ("patient", "encounter", "visit")
                or names & inputs.lasting
                or (term.domain == "diagnosis" and inputs.all_diagnoses)
            ):
                lasting.append(number)
            elif names & inputs.recent or not term.codings:  # a cancel need not say what was ordered
                recent.append(number)
        selection = self._selections[mapper.version, inputs] = _Selection(
            tuple(recent), tuple(lasting), len(self.terms)
        )
        return selection

    def by_key(self, connection: Connection, patients: Patients, keys: Iterable[str]) -> list[Fact]:
        rows = select_in(connection, _BY_KEY, keys)
        if rows:
            self.refresh(connection)
            patients.load_ids(row.alias_id for row in rows)
        return self._decode(rows, patients)

    def of_entry(self, connection: Connection, patients: Patients, seq: int) -> list[Fact]:
        """What one journal entry stated."""
        self.refresh(connection)
        patients.load_ids(
            ids := connection.scalars(select(tables.mention.c.alias_id).where(tables.mention.c.seq == seq)).all()
        )
        return self._decode(connection.execute(_ALL.where(_fact.seq == seq), {"aliases": ids}).all(), patients)

    def _decode(self, rows: Sequence[AnyRow], patients: Patients) -> list[Fact]:
        facts = _FACTS.decode(b"[%s]" % b",".join([row[2] for row in rows]))
        aliases, terms = patients.aliases, self.terms
        for fact, row in zip(facts, rows, strict=True):
            fact.alias, fact.term = aliases[row[0]], terms[row[1]]
        return facts

    def scan(self, connection: Connection) -> Iterator[tuple[int, Fact]]:
        """Every stored version with its alias id, but for those of which a fuller copy has been made."""
        self.refresh(connection)
        waiting = set(connection.execute(select(tables.waiting)).all())
        for alias_id, term_id, body in connection.execute(_VERSIONS):
            fact = _FACT.decode(body)
            fact.term = self.terms[term_id]
            if not fact.references or all((key, fact.key) in waiting for key in fact.references.values()):
                yield alias_id, fact

    def holders_of(self, connection: Connection, mapper: Mapper, model: Model) -> list[int]:
        """The aliases that have a fact that can open one of a model's episodes."""
        self.refresh(connection)
        names = {name for _, name in model.triggers}
        domains = {_DOMAINS[kind] for kind, name in model.triggers if not name}
        named = [number for number, term in self.terms.items() if names & mapper.meaning(term).names]
        holding = select(_fact.alias_id).where(_terms("terms")).group_by(_fact.alias_id).order_by(func.min(_fact.id))
        found = dict.fromkeys(connection.scalars(holding, {"terms": named}))
        unnamed = [number for number, term in self.terms.items() if term.domain in domains]
        for alias_id, term_id, body in connection.execute(_VERSIONS.where(_terms("terms")), {"terms": unnamed}):
            if alias_id not in found and model.opens(replace(_FACT.decode(body), term=self.terms[term_id])):
                found[alias_id] = None
        return list(found)


def holders(connection: Connection, keys: Iterable[str]) -> dict[str, set[int]]:
    """The aliases under which each key has been filed."""
    found: dict[str, set[int]] = {}
    for key, alias_id in select_in(connection, _HOLDERS, keys):
        found.setdefault(key, set()).add(alias_id)
    return found


def load_referents(connection: Connection, keys: Iterable[str], into: dict[str, Referent]) -> None:
    """These referents, and their ingredients."""
    wanted = set(keys)
    for _ in range(2):
        for (body,) in select_in(connection, _REFERENTS, wanted - into.keys()):
            referent = _REFERENT.decode(body)
            into[referent.key] = referent
        wanted = {part for key in wanted & into.keys() for part in into[key].ingredients}


def save_referents(connection: Connection, referents: Mapping[str, Referent]) -> dict[str, list[str]]:
    """Store them, and take those who waited for them off the list: each fact's key, with what it waited for."""
    upsert(connection, tables.referent, [{"key": key, "body": _encode(it)} for key, it in referents.items()])
    waited: dict[str, list[str]] = {}
    for referent_key, fact_key in select_in(connection, _WAITING, referents):
        waited.setdefault(fact_key, []).append(referent_key)
    if waited:
        done = delete(tables.waiting).where(tables.waiting.c.referent_key == bindparam("done"))
        connection.execute(done, [{"done": key} for key in {key for keys in waited.values() for key in keys}])
    return waited


def keep_waiting(connection: Connection, facts: Iterable[Fact]) -> None:
    waits = {(key, fact.key) for fact in facts for key in fact.references.values()}
    upsert(connection, tables.waiting, [{"referent_key": key, "fact_key": fact_key} for key, fact_key in waits])
