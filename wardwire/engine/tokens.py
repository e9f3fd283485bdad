"""API tokens. Only a hash is stored; a token has 256 random bits, so a fast hash is enough."""

import hashlib
import re
import secrets
from typing import Any, Literal, NamedTuple, TypeAlias

from sqlalchemy import Connection, delete, insert, select

from wardwire.engine.charts import NotFound
from wardwire.engine.clock import wall_time
from wardwire.engine.roster import Refused
from wardwire.engine.site import Site
from wardwire.engine.store import audit
from wardwire.engine.store.tables import token
from wardwire.timeline.instants import iso

Role: TypeAlias = Literal["feed", "viewer", "operator"]


class Holder(NamedTuple):
    name: str
    role: Role
    sees_distress: bool = False

    def may(self, role: Role) -> bool:
        """An operator may also view. Nobody who can read may feed, and the other way round."""
        return self.role == role or (role, self.role) == ("viewer", "operator")


def digest(text: str) -> bytes:
    return hashlib.sha256(text.encode("utf-8", "replace")).digest()


def add(site: Site, holder: Holder) -> str:
    if not re.fullmatch(r"\w[\w .@-]{0,63}", holder.name):
        raise Refused("a token's name has up to 64 letters, digits, spaces and . @ -")
    text = "ww_" + secrets.token_urlsafe(32)
    with site.database.write() as connection:
        if connection.scalar(select(token.c.name).where(token.c.name == holder.name)):
            raise Refused(f'there is already a token named "{holder.name}"; revoke it first')
        connection.execute(insert(token), holder._asdict() | {"digest": digest(text), "made_at": wall_time()})
        audit.record(
            connection, "add token", detail=f"{holder.name}, {holder.role}{', distress' * holder.sees_distress}"
        )
    return text


def revoke(site: Site, name: str) -> None:
    with site.database.write() as connection:
        if not connection.execute(delete(token).where(token.c.name == name)).rowcount:
            raise NotFound(f'there is no token named "{name}"')
        audit.record(connection, "revoke token", detail=name)


def holders(connection: Connection) -> dict[bytes, Holder]:
    return {it.digest: Holder(it.name, it.role, it.sees_distress) for it in connection.execute(select(token))}


def listed(connection: Connection) -> list[dict[str, Any]]:
    rows = connection.execute(select(token).order_by(token.c.name))
    return [{"name": it.name, "role": it.role, "distress": it.sees_distress, "made_at": iso(it.made_at)} for it in rows]
