"""The schema. Times are microseconds since 1970 in UTC, and each `body` is JSON.

The journal is the record. Aliases, links, terms, facts and referents are derived from it, and are only added to.
"""

from typing import Any

from sqlalchemy import BigInteger, Column, Index, Integer, LargeBinary, Table, UniqueConstraint
from sqlmodel import Field, SQLModel

# SQLite numbers rows by itself only if the key is declared INTEGER, which there has 64 bits.
_SERIAL = BigInteger().with_variant(Integer, "sqlite")


def _serial() -> Any:
    return Field(default=None, sa_column=Column(_SERIAL, primary_key=True))


def _big(**options: Any) -> Any:
    return Field(sa_type=BigInteger, **options)


def _bytes(**options: Any) -> Any:
    return Field(sa_type=LargeBinary, **options)


class Setting(SQLModel, table=True):
    name: str = Field(primary_key=True)
    value: str


class Journal(SQLModel, table=True):
    __table_args__ = (Index("ix_journal_control", "control_id", "source"), {"sqlite_autoincrement": True})

    seq: int | None = _serial()
    digest: bytes = _bytes(unique=True)
    received_at: int = _big()
    is_live: bool
    is_refused: bool
    is_damaged: bool  # cut short, or refused before it was read; reading it again could take part of it for the whole
    format: str
    source: str
    request: str  # the HTTP method and path, if it matters to the reading
    origin: str  # a file and line, or the listener
    message_type: str
    control_id: str
    repeats: int | None = _big(default=None)  # the entry that this one reprocesses
    raw: bytes = _bytes()  # empty once it has been pruned or purged


class Mention(SQLModel, table=True):
    """An entry that is about a patient."""

    __table_args__ = (Index("ix_mention_seq", "seq"), {"sqlite_with_rowid": False})

    alias_id: int = _big(primary_key=True)
    seq: int = _big(primary_key=True)


class Backlog(SQLModel, table=True):
    """Acknowledged, and not yet filed and scored."""

    seq: int = Field(sa_column=Column(_SERIAL, primary_key=True, autoincrement=False))


class Finding(SQLModel, table=True):
    """Something wrong with an entry. While `is_held`, some or all of the entry is in quarantine."""

    id: int | None = _serial()
    seq: int = _big(index=True)
    is_held: bool = Field(index=True)
    body: bytes = _bytes()


class Tally(SQLModel, table=True):
    family: str = Field(primary_key=True)
    name: str = Field(primary_key=True)
    total: int = _big()


class Alias(SQLModel, table=True):
    __table_args__ = (UniqueConstraint("value", "authority", "source", name="uq_alias_name"),)

    id: int | None = _serial()
    authority: str
    value: str
    source: str
    type: str
    issuer: str
    is_known: bool  # false only during a rebuild, until the journal names it again


class Link(SQLModel, table=True):
    id: int | None = _serial()
    alias_id: int = _big(index=True)
    to_id: int = _big(index=True)
    joins: bool
    body: bytes = _bytes()


class Term(SQLModel, table=True):
    id: int | None = _serial()
    digest: bytes = _bytes(unique=True)
    body: bytes = _bytes()


class Fact(SQLModel, table=True):
    __table_args__ = (
        Index("ix_fact_series", "alias_id", "term_id", "observed_at"),
        Index("ix_fact_key", "key", "alias_id"),
    )

    id: int | None = _serial()
    alias_id: int = _big()
    term_id: int = _big()
    observed_at: int = _big()
    key: str
    seq: int = _big()
    body: bytes = _bytes()


class Referent(SQLModel, table=True):
    key: str = Field(primary_key=True)
    body: bytes = _bytes()


class Waiting(SQLModel, table=True):
    """A fact that refers to something that has not arrived."""

    referent_key: str = Field(primary_key=True)
    fact_key: str = Field(primary_key=True)


class MapVersion(SQLModel, table=True):
    __tablename__ = "map_version"

    id: int | None = _serial()
    version: str
    applied_at: int = _big()
    body: bytes = _bytes()


class Deployment(SQLModel, table=True):
    """A log. A model's last row says which bundle it runs, and whether its results are sent."""

    id: int | None = _serial()
    model: str
    action: str
    bundle: str
    mode: str
    candidate: str  # a bundle in shadow beside it
    approver: str
    report: int | None = _big(default=None)
    account: str  # that made the change
    at: int = _big()


class Report(SQLModel, table=True):
    id: int | None = _serial()
    kind: str  # backtest or monitoring
    model: str
    bundle: str = Field(index=True)
    at: int = _big()
    body: bytes = _bytes()


class TrainedOn(SQLModel, table=True):
    __tablename__ = "trained_on"

    bundle: str = Field(primary_key=True)
    alias_id: int = _big(primary_key=True)


class Tube(SQLModel, table=True):
    number: str = Field(primary_key=True)
    alias_id: int = _big(primary_key=True)
    ordered_at: int = _big(primary_key=True)


class Task(SQLModel, table=True):
    id: int | None = _serial()
    episode: str = Field(index=True)
    decision: str
    kind: str  # dilute or hold
    factor: int
    specimen: str
    text: str
    state: str = Field(index=True)  # open, then done, declined or lapsed
    raised_at: int = _big()
    lapses_at: int = _big()
    closed_by: str
    closed_at: int | None = _big(default=None)


class Feed(SQLModel, table=True):
    source: str = Field(primary_key=True)
    heard_at: int = _big()


class Due(SQLModel, table=True):
    alias_id: int = _big(primary_key=True)
    model: str = Field(primary_key=True)
    due_at: int = _big(index=True)


class Decision(SQLModel, table=True):
    __table_args__ = (
        Index("ix_decision_current", "alias_id", "is_current", "decided_at"),
        Index("ix_decision_alerts", "model", "is_alert", "decided_at"),
        Index("ix_decision_bundle", "bundle", "decided_at"),
    )

    number: int | None = _serial()
    id: str = Field(index=True)
    model: str
    alias_id: int = _big()
    bundle: str
    episode: str = Field(index=True)
    decided_at: int = _big()
    expires_at: int = _big(index=True)
    is_current: bool
    is_shadow: bool
    is_alert: bool
    outcome: str  # the kind of its result
    body: bytes = _bytes()
    features: bytes = _bytes()  # safetensors, compressed with zlib
    entries: bytes = _bytes()  # the journal entries that it cites


class Outbox(SQLModel, table=True):
    __table_args__ = (
        Index("ix_outbox_queue", "state", "destination", "id"),
        Index("ix_outbox_patient", "alias_id", "state"),
    )

    id: int | None = _serial()
    decision: int = _big(index=True)
    model: str
    episode: str = Field(index=True)
    destination: str
    alias_id: int = _big()  # the lowest of the patient's, by which their letters are kept in order
    called_for_at: int = _big()
    state: str  # pending; then sent, expired, superseded, needless or stopped; or refused or held, until dismissed
    in_doubt: bool  # whether a try may have arrived
    is_retraction: bool  # needless unless something earlier in the episode may have arrived
    is_superseded: bool
    expires_at: int = _big()
    attempts: int
    retry_at: int = _big()  # on the wall clock
    detail: str
    payload: bytes = _bytes()


class BundleFile(SQLModel, table=True):
    """So that a bundle added at one node reaches the others."""

    __tablename__ = "bundle_file"

    model: str = Field(primary_key=True)
    bundle: str = Field(primary_key=True)
    name: str = Field(primary_key=True)
    content: bytes = _bytes()


class Wanted(SQLModel, table=True):
    """A patient whose history is to be fetched from a server, or has been."""

    alias_id: int = _big(primary_key=True)
    server: str = Field(primary_key=True)
    is_fetched: bool = Field(index=True)
    asked_at: int = _big()


class Stray(SQLModel, table=True):
    """One of the first values of a term that got no concept."""

    id: int | None = _serial()
    term_id: int = _big()
    value: float | None = None
    text: str | None = None


class Token(SQLModel, table=True):
    name: str = Field(primary_key=True)
    digest: bytes = _bytes(unique=True)
    role: str
    sees_distress: bool
    made_at: int = _big()


class Audit(SQLModel, table=True):
    id: int | None = _serial()
    at: int = _big()
    actor: str
    action: str
    patient: str = Field(index=True)
    detail: str


def _table(name: str) -> Table:
    return SQLModel.metadata.tables[name]


# The hot paths use batched Core statements, and not the ORM.
setting, journal, backlog, finding, tally = map(_table, ("setting", "journal", "backlog", "finding", "tally"))
alias, link, term, fact, referent, waiting = map(_table, ("alias", "link", "term", "fact", "referent", "waiting"))
map_version, deployment, due, decision, outbox = map(_table, ("map_version", "deployment", "due", "decision", "outbox"))
report, trained_on, feed, tube, task = map(_table, ("report", "trained_on", "feed", "tube", "task"))
mention, bundle_file, wanted, stray = map(_table, ("mention", "bundle_file", "wanted", "stray"))
token, audit = map(_table, ("token", "audit"))
