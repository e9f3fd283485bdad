"""Which bundle each model runs at a site, and whether its results are sent. Every change is a row in a log."""

from typing import NamedTuple

import msgspec
from sqlalchemy import Connection, func, insert, select

from wardwire.engine import registry
from wardwire.engine.charts import NotFound
from wardwire.engine.clock import wall_time
from wardwire.engine.registry import Deployment, Mode
from wardwire.engine.site import Site
from wardwire.engine.store import audit, outbox, tables
from wardwire.engine.store.statements import scalar, upsert
from wardwire.mappings.catalogue import shipped
from wardwire.models.bundle import MANIFEST, Bundle, BundleError
from wardwire.models.contract import Model
from wardwire.models.evaluation import PASSED, Json, judge
from wardwire.timeline.instants import Instant

HUNG = "halt"  # the action of a stop that the service made itself
_LAST_CHANGE = select(func.max(tables.deployment.c.id))


class Refused(Exception):
    """A change that the site's rules do not allow."""


class Change(NamedTuple):
    model: str
    action: str
    bundle: str
    mode: Mode
    candidate: str = ""
    approver: str = ""
    report: int | None = None  # the backtest that a promotion rests on
    account: str = ""
    at: Instant = 0


_CHANGES = select(*(tables.deployment.c[it] for it in Change._fields)).order_by(tables.deployment.c.id)
_IN_FORCE = _CHANGES.where(tables.deployment.c.id.in_(_LAST_CHANGE.group_by(tables.deployment.c.model)))


def changes(connection: Connection, model: str) -> list[Change]:
    return [Change(*row) for row in connection.execute(_CHANGES.where(tables.deployment.c.model == model))]


def latest_changes(connection: Connection) -> dict[str, Change]:
    """By model: the change that is in force."""
    return {row.model: Change(*row) for row in connection.execute(_IN_FORCE)}


def last_change(connection: Connection) -> int:
    return scalar(connection, _LAST_CHANGE) or 0


def _record(connection: Connection, change: Change) -> Change:
    change = change._replace(account=audit.actor(), at=wall_time())
    audit.record(connection, f"{change.action} model", detail=f"{change.model} {change.bundle}")
    connection.execute(insert(tables.deployment), change._asdict())
    return change


def reports(connection: Connection, bundle: str) -> list[tuple[int, Json]]:
    query = select(tables.report.c.id, tables.report.c.body).where(
        tables.report.c.bundle == bundle, tables.report.c.kind == "backtest"
    )
    return [
        (number, msgspec.json.decode(body)) for number, body in connection.execute(query.order_by(tables.report.c.id))
    ]


class Roster:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._loaded: dict[str, Bundle] = {}

    def model(self, name: str) -> Model:
        if name not in self._site.models:
            raise NotFound(f'there is no model "{name}"; the models are {", ".join(self._site.models)}')
        return self._site.models[name]

    def stored(self, name: str) -> list[str]:
        """The ids of a model's bundles, oldest first."""
        self._fetch(name)
        manifests = (self._site.folder / "models" / name).glob(f"*/{MANIFEST}")
        return [path.parent.name for path in sorted(manifests, key=lambda path: path.stat().st_mtime_ns)]

    def _fetch(self, name: str) -> None:
        """Those that another node has added."""
        folder, files = self._site.folder / "models" / name, tables.bundle_file.c
        with self._site.database.read() as connection:
            for bundle_id in connection.scalars(select(files.bundle).where(files.model == name).distinct()).all():
                if not (folder / bundle_id / MANIFEST).exists():
                    found = dict(
                        connection.execute(
                            select(files.name, files.content).where(files.model == name, files.bundle == bundle_id)
                        ).all()
                    )
                    Bundle(found.pop(MANIFEST), found).save(folder / bundle_id)

    def bundle(self, name: str, bundle_id: str) -> Bundle:
        """By its id, or the start of it. Its files are checked against their hashes."""
        matches = [it for it in self.stored(name) if it.startswith(bundle_id)]
        if len(matches) != 1 or not bundle_id:
            raise BundleError(f'"{bundle_id}" names {len(matches)} bundles of {name}; see `wardwire models list`')
        if matches[0] not in self._loaded:
            self._loaded[matches[0]] = Bundle.load(self._site.folder / "models" / name / matches[0], matches[0])
        return self._loaded[matches[0]]

    def usable(self, name: str, bundle_id: str | None) -> Bundle:
        """One that suits the model as it is now; by default the one in use."""
        model = self.model(name)
        bundle = self.bundle(name, bundle_id or self.state(name).bundle)
        registry.check_suits(model, bundle, shipped())
        return bundle

    def add(self, bundle: Bundle) -> None:
        registry.check_suits(self.model(bundle.manifest.model), bundle, shipped())
        bundle.save(self._site.folder / "models" / bundle.manifest.model / bundle.id)
        about = {"model": bundle.manifest.model, "bundle": bundle.id}
        with self._site.database.write() as connection:
            upsert(
                connection,
                tables.bundle_file,
                [about | {"name": name, "content": it} for name, it in bundle.files.items()],
            )

    def states(self) -> dict[str, Change]:
        """A model that is new to the site gets its starter, which the site then keeps through upgrades."""
        with self._site.database.read() as connection:
            found = latest_changes(connection)
        for name, model in self._site.models.items():
            if name not in found and model.starter:
                self.add(starter := Bundle.load(model.starter))
                mode: Mode = "live" if self._site.is_test else "shadow"
                with self._site.database.write() as connection:
                    found[name] = (
                        changes(connection, name) or [_record(connection, Change(name, "start", starter.id, mode))]
                    )[-1]
        return {name: found[name] for name in self._site.models if name in found}

    def state(self, name: str) -> Change:
        if (found := self.states().get(self.model(name).name)) is None:
            raise NotFound(f"{name} has no bundle in use; train one, then `wardwire models shadow {name} BUNDLE`")
        return found

    def deploy(self, state: Change) -> list[Deployment]:
        model = self.model(state.model)
        if state.mode == "stopped":
            return [Deployment(model, None, "stopped")]
        bundle = self.usable(state.model, state.bundle)
        if state.mode == "live" and not self._site.is_test:
            registry.check_may_go_live(bundle)
        beside = [Deployment(model, self.usable(state.model, it), "shadow", it) for it in [state.candidate] if it]
        return [Deployment(model, bundle, state.mode), *beside]

    def deployments(self) -> list[Deployment]:
        return [deployment for state in self.states().values() for deployment in self.deploy(state)]

    def shadow(self, name: str, bundle_id: str | None) -> Change:
        """A named bundle runs beside a live one. Otherwise the model itself goes into shadow."""
        bundle, now = self.usable(name, bundle_id), self.states().get(name)
        if now and now.mode == "live" and bundle.id != now.bundle:
            return self._change(Change(name, "shadow", now.bundle, "live", bundle.id, now.approver, now.report))
        return self._change(Change(name, "shadow", bundle.id, "shadow"))

    def stop(self, name: str, action: str = "stop") -> Change:
        return self._change(Change(name, action, self.state(name).bundle, "stopped"))

    def promote(self, name: str, bundle_id: str | None, approver: str) -> Change:
        bundle = self.usable(name, bundle_id or self.state(name).candidate or None)
        report = None if self._site.is_test else self._evidence(name, bundle, approver)
        return self._change(Change(name, "promote", bundle.id, "live", approver=approver.strip(), report=report))

    def _evidence(self, name: str, bundle: Bundle, approver: str) -> int:
        registry.check_may_go_live(bundle)
        with self._site.database.read() as connection:
            found = reports(connection, bundle.id)
        if not found:
            raise Refused(
                f"bundle {bundle.id} has no report from this site; run `wardwire backtest {name} --bundle {bundle.id}`"
            )
        # The last one, so that a pass cannot be picked out of several tries.
        number, report = found[-1]
        verdict, checks = judge(report["counts"], report["metrics"], self.model(name).settings.criteria)
        if verdict != PASSED:
            missed = (f"  not met: {it['criterion']} (found {it['found']})" for it in checks if not it["met"])
            raise Refused("\n".join([f"the last report on bundle {bundle.id} is not a pass: {verdict}", *missed]))
        if not approver.strip():
            raise Refused("at a production site, a promotion needs --approver NAME")
        return number

    def rollback(self, name: str) -> Change:
        """Back to what was in use before the last promotion that has not been rolled back."""
        now = self.state(name)
        with self._site.database.read() as connection:
            log = changes(connection, name)
        displaced: list[Change] = []
        for before, change in zip([log[0]._replace(mode="shadow"), *log], log, strict=False):
            if change.action == "promote":
                displaced.append(before)
            elif change.action == "rollback":
                displaced.pop()
        if not displaced:
            raise Refused(f"{name} has no promotion to roll back; `wardwire models stop {name}` stops it")
        back = displaced[-1]._replace(action="rollback", candidate="")
        # A rollback changes the bundle. It never turns on what somebody has turned off since.
        back = back if now.mode == "live" else back._replace(mode=now.mode)
        self.deploy(back)
        return self._change(back)

    def _change(self, change: Change) -> Change:
        with self._site.database.write() as connection:
            earlier = changes(connection, change.model)
            if change.mode != "live" or (change.action == "rollback" and change.bundle != earlier[-1].bundle):
                outbox.cancel(connection, change.model)
            return _record(connection, change)
