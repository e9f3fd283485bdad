"""Every fault in a site's settings, maps, bundles and connections, at once."""

import tomllib
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from sqlalchemy.exc import DBAPIError

from wardwire.adapters.fhir.access import ServerError
from wardwire.adapters.fhir.capabilities import Capabilities
from wardwire.adapters.hl7v2.mllp import MllpClient
from wardwire.engine.config import FILE_NAME, Config, read_config
from wardwire.engine.connections import Destination, Remote, SiteError, mllp_client, split_address
from wardwire.engine.exposure import exposures
from wardwire.engine.registry import installed_models
from wardwire.engine.roster import Change, Roster
from wardwire.engine.site import Site
from wardwire.engine.store.database import SchemaError
from wardwire.mappings.catalogue import shipped
from wardwire.mappings.sitemaps import MapError, read_site_maps
from wardwire.models.bundle import BundleError
from wardwire.spreadsheets import SheetError

Finding = tuple[str, list[str]]  # what was checked, and its faults


def _faults(check: Callable[[], object]) -> list[str]:
    try:
        check()
    except (SiteError, SchemaError, MapError, BundleError, SheetError, ServerError) as error:
        return str(error).splitlines()
    except DBAPIError as error:
        return str(error.orig).splitlines()[:1]
    except OSError as error:
        return [f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)]
    return []


def check_site(folder: Path) -> Iterator[Finding]:
    faults = _faults(partial(read_config, folder))
    yield "settings", faults
    if not (folder / FILE_NAME).is_file():
        return
    yield "maps", _faults(partial(read_site_maps, folder / "maps", shipped()))
    is_open = folder.stat().st_mode & 0o077
    yield "permissions", [f"others can enter {folder}; run chmod 700 on it"] if is_open else []
    if faults:
        try:
            written = Config.model_construct(
                models=tomllib.loads((folder / FILE_NAME).read_text("utf-8-sig")).get("models", {})
            )
            yield "models' settings", _faults(partial(installed_models, written))
        except (ValueError, TypeError):
            pass  # which is among the faults of the settings
        return

    config = read_config(folder)
    yield from _connections(config, folder)
    yield "database", (faults := _faults(lambda: Site.open(folder).close()))
    if faults:
        return
    with closing(Site.open(folder)) as site:
        yield "listeners", list(exposures(site))
        yield "models' settings", (faults := _faults(lambda: site.models))
        for name, state in ({} if faults else Roster(site).states()).items():
            yield f"bundle of {name}", _faults(partial(_load, Roster(site), state))


def _load(roster: Roster, state: Change) -> None:
    for bundle in filter(None, (deployment.bundle for deployment in roster.deploy(state))):
        bundle.load_networks()


def _connections(config: Config, folder: Path) -> Iterator[Finding]:
    def reach(client: Callable[[], MllpClient]) -> None:
        client().connect().close()

    def ask(remote: Remote) -> None:
        with closing(remote.client(folder)) as client:
            offered = Capabilities.of(client)
        if isinstance(remote, Destination) and (found := offered.route(remote.resource, remote.write)).works is False:
            raise ServerError(found.why)

    for name, tls in (("MLLP", config.listen.mllp_tls), ("HTTP", config.listen.http_tls)):
        if tls:
            yield f"TLS for {name}", _faults(partial(tls.context, folder, is_server=True))
    for name, route in config.routes.items():
        yield (
            f"destination {name}",
            _faults(partial(ask, route) if route.url else partial(reach, partial(mllp_client, route, folder))),
        )
    for name, server in config.servers.items():
        yield f"server {name}", _faults(partial(ask, server))
    if config.lis:
        yield "the LIS", _faults(partial(reach, partial(mllp_client, config.lis, folder)))
    for name, analyzer in config.analyzers.items():
        if analyzer.address:
            yield f"analyzer {name}", _faults(partial(reach, partial(MllpClient, *split_address(analyzer.address))))
