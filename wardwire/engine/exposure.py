"""What a site must have in place before it listens beyond its own machine."""

from collections.abc import Iterator

from wardwire.engine import tokens
from wardwire.engine.config import FILE_NAME
from wardwire.engine.connections import is_loopback
from wardwire.engine.site import Site


def needs_credentials(site: Site) -> bool:
    """Only a test site on loopback is open, and only until it has a token."""
    with site.database.read() as connection:
        return not site.is_test or not is_loopback(site.config.listen.host) or bool(tokens.holders(connection))


def exposures(site: Site) -> Iterator[str]:
    listen = site.config.listen
    if is_loopback(listen.host):
        return
    place = f'{FILE_NAME}: listen.host is "{listen.host}", so'
    with site.database.read() as connection:
        if not tokens.holders(connection):
            yield f"{place} HTTP needs a token; make one with `wardwire tokens add`"
    if listen.allow:
        return
    if not listen.http_tls:
        yield f"{place} HTTP needs listen.http_tls, or listen.allow with the proxy that has TLS"
    if not (listen.mllp_tls and listen.mllp_tls.ca):
        yield f"{place} MLLP needs listen.mllp_tls with a ca for its senders' certificates, or listen.allow"
    if any(analyzer.protocol == "astm" for analyzer in site.config.analyzers.values()):
        yield f"{place} ASTM, which has no TLS, needs listen.allow"
