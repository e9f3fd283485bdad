"""Who is asking, and whether they may."""

import hmac
import time
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from fastapi import HTTPException, Request
from starlette.concurrency import run_in_threadpool

from wardwire.engine import tokens
from wardwire.engine.connections import is_loopback
from wardwire.engine.exposure import needs_credentials
from wardwire.engine.site import Site
from wardwire.engine.store.audit import ACTOR
from wardwire.engine.tokens import Holder, Role

COOKIE = "wardwire"
SESSION_SECONDS = 8 * 3600
ANYONE = Holder("", "operator", sees_distress=True)
_FRESH_SECONDS = 1


class Guard:
    def __init__(self, site: Site) -> None:
        self._site, self._holders, self._is_open, self._read_at = site, dict[bytes, Holder](), False, -1e9

    def _refresh(self) -> None:
        with self._site.database.read() as connection:
            self._holders = tokens.holders(connection)
        self._is_open, self._read_at = not needs_credentials(self._site), time.monotonic()

    async def _fresh(self, *, at_once: bool = False) -> None:
        if time.monotonic() - self._read_at > (0.05 if at_once else _FRESH_SECONDS):
            await run_in_threadpool(self._refresh)

    async def with_token(self, token: str) -> Holder | None:
        await self._fresh(at_once=tokens.digest(token) not in self._holders)
        return self._holders.get(tokens.digest(token))

    def session(self, token: str) -> str:
        """A cookie's value. It does not hold the token, and ends when the token is revoked."""
        until = str(int(time.time()) + SESSION_SECONDS)
        return f"{until}.{self._signature(tokens.digest(token), until)}"

    def _signature(self, digest: bytes, until: str) -> str:
        return hmac.digest(self._site.secret + digest, f"session until {until}".encode(), "sha256").hex()

    async def holder(self, request: Request) -> Holder | None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        await self._fresh()
        if scheme.lower() == "bearer" and (found := await self.with_token(token.strip())):
            return found
        until, _, signature = request.cookies.get(COOKIE, "").partition(".")
        if until.isdecimal() and len(until) < 12 and int(until) > time.time():
            for digest, holder in self._holders.items():
                if hmac.compare_digest(self._signature(digest, until).encode(), signature.encode()):
                    return holder
        # A web page can point a name of its own at 127.0.0.1, and would then be of the same origin.
        return ANYONE if self._is_open and is_loopback(request.url.hostname or "") else None

    def requires(self, role: Role | None) -> Callable[[Request], Awaitable[Holder]]:
        """A dependency. With no role, any token will do."""

        async def check(request: Request) -> Holder:
            refuse_other_origins(request)
            if (holder := await self.holder(request)) is None:
                raise HTTPException(401, "send a token, as Authorization: Bearer", {"WWW-Authenticate": "Bearer"})
            if role and holder is not ANYONE and not holder.may(role):
                raise HTTPException(403, f"this needs the role {role}")
            ACTOR.set(holder.name or "anyone at this test site")
            request.state.holder = holder
            return holder

        return check


def refuse_other_origins(request: Request) -> None:
    if request.method in ("GET", "HEAD"):
        return
    origin, site = request.headers.get("origin"), request.headers.get("sec-fetch-site")
    is_ours = (
        site == "same-origin" if site else origin is None or urlsplit(origin).netloc == request.headers.get("host")
    )
    if not is_ours:
        raise HTTPException(403, "a request from another origin changes nothing")
