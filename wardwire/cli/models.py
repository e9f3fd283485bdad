"""`wardwire models`: which bundles run, and whether their results are sent. No change needs a restart."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wardwire.cli import common
from wardwire.cli.common import REFUSED, JsonOption, ModelArgument, SiteOption, progress, say

if TYPE_CHECKING:
    from wardwire.engine.roster import Change

app = typer.Typer(help="List, promote, stop and watch models.", no_args_is_help=True)

BundleArgument = Annotated[str | None, typer.Argument(metavar="BUNDLE", help="Its id, or the start of it.")]


def _print_state(state: "Change") -> None:
    beside = f", with {state.candidate} in shadow beside it" if state.candidate else ""
    print(
        f"{state.model} is {'in shadow' if state.mode == 'shadow' else state.mode}, with bundle {state.bundle}{beside}"
    )


@app.command("list")
def list_bundles(site: SiteOption = Path(), as_json: JsonOption = False) -> None:
    """Print each bundle of each model, with what it is doing and its last report."""
    from wardwire.engine.roster import Roster, reports
    from wardwire.models.bundle import BundleError

    rows = []
    with common.open_site(site) as opened:
        roster = Roster(opened)
        states = roster.states()
        for name in opened.models:
            state = states.get(name)
            roles = {state.candidate: "candidate", state.bundle: state.mode} if state else {}
            for bundle_id in roster.stored(name):
                try:
                    origin: str = roster.usable(name, bundle_id).manifest.provenance.origin
                except BundleError as error:
                    origin = "unusable"
                    say(str(error))
                with opened.database.read() as connection:
                    verdict = next((report["verdict"] for _, report in reversed(reports(connection, bundle_id))), "")
                rows.append(
                    {
                        "model": name,
                        "bundle": bundle_id,
                        "mode": roles.get(bundle_id, ""),
                        "data": origin,
                        "report": verdict,
                    }
                )
    common.print_rows(rows, as_json)


@app.command()
def show(model: ModelArgument, bundle: BundleArgument = None, site: SiteOption = Path()) -> None:
    """Print a model card: what it is for, what it was trained on, and how it did here."""
    from wardwire.engine.roster import Roster, changes, reports
    from wardwire.timeline.instants import iso

    with common.open_site(site) as opened:
        roster = Roster(opened)
        chosen, card = roster.model(model), roster.usable(model, bundle)
        with opened.database.read() as connection:
            judged, log = reports(connection, card.id), changes(connection, model)
    manifest, data = card.manifest, card.manifest.provenance
    figures = {**manifest.parameters, **manifest.metrics}
    inputs = ", ".join(sorted(chosen.inputs.recent | chosen.inputs.lasting))
    lines = [
        f"{model}, bundle {card.id}: {chosen.outcome.display}",
        f"\nIntended use\n  {chosen.intended_use}",
        f"\nInputs (feature version {manifest.feature_version})\n  {inputs}",
        f"\nTraining data ({data.origin})\n  {data.description}",
        f"  {data.patients:,} patients, {data.examples:,} decisions, {data.events:,} events; seed {data.seed}"
        + (f"; started from bundle {data.parent}" if data.parent else ""),
        "\nFrom training",
        *(f"  {name.replace('_', ' ')}: {value:.4g}" for name, value in figures.items()),
        "\nAt this site",
    ]
    for number, report in judged:
        auroc = report["metrics"] and ", AUROC {value} ({low} to {high})".format(**report["metrics"]["auroc"])
        lines.append(f"  report {number}: {report['verdict']}, on {report['counts']['events']} events{auroc or ''}")
    lines += [] if judged else ["  not validated"]
    lines.append("\nLog")
    for it in log:
        approval = (
            f", approved by {it.approver}" + (f" on report {it.report}" if it.report else "") if it.approver else ""
        )
        lines.append(
            f"  {iso(it.at)[:19]}Z  {it.action} by {it.account}: {it.bundle} {it.mode} {it.candidate}".rstrip()
            + approval
        )
    print(*map(common.printable, "\n".join(lines).split("\n")), sep="\n")


@app.command()
def add(folder: Annotated[Path, typer.Argument(exists=True, file_okay=False)], site: SiteOption = Path()) -> None:
    """Copy in a bundle from another site, after checking it."""
    from wardwire.engine.roster import Roster
    from wardwire.models.bundle import Bundle

    bundle = Bundle.load(folder)
    with common.open_site(site) as opened:
        roster = Roster(opened)
        roster.states()
        roster.add(bundle)
    print(f"bundle {bundle.id}")


@app.command()
def shadow(model: ModelArgument, bundle: BundleArgument = None, site: SiteOption = Path()) -> None:
    """Score and store, and send nothing. A named bundle runs beside the live one, if there is one."""
    from wardwire.engine.roster import Roster

    with common.open_site(site) as opened:
        _print_state(Roster(opened).shadow(model, bundle))


@app.command()
def promote(
    model: ModelArgument,
    bundle: BundleArgument = None,
    approver: Annotated[str, typer.Option(metavar="NAME", help="Who has approved it.")] = "",
    site: SiteOption = Path(),
) -> None:
    """Go live, by default with the bundle in shadow. Production needs a passing report and an approver."""
    from wardwire.engine.roster import Roster

    with common.open_site(site) as opened:
        _print_state(Roster(opened).promote(model, bundle, approver))


@app.command()
def stop(model: ModelArgument, site: SiteOption = Path()) -> None:
    """Stop scoring at once, and drop the results that are waiting to be sent."""
    from wardwire.engine.roster import Roster

    with common.open_site(site) as opened:
        _print_state(Roster(opened).stop(model))


@app.command()
def rollback(model: ModelArgument, site: SiteOption = Path()) -> None:
    """Go back to what ran before the last promotion."""
    from wardwire.engine.roster import Roster

    with common.open_site(site) as opened:
        _print_state(Roster(opened).rollback(model))


@app.command()
def monitor(site: SiteOption = Path(), as_json: JsonOption = False) -> None:
    """Run the daily check of drift, load and performance now. Exits with 1 if there is an alarm."""
    from wardwire.engine import monitoring

    with common.open_site(site) as opened:
        with opened.database.read() as connection:
            now = opened.now(connection)
        found = monitoring.monitor(opened, now)
    for it in found:
        if as_json:
            print(json.dumps(it))
            continue
        load, performance = it["load"], it["performance"]
        auroc = performance["metrics"] and f", AUROC {performance['metrics']['auroc']['value']}"
        print(f"{it['model']}, bundle {it['bundle']} ({it['mode']})")
        not_scored = f"{load['not_scored_share'] or 0:.0%} not scored"
        print(f"  last 7 days: {it['decisions']:,} decisions, {not_scored}, {load['alerts']} alerts")
        print(f"  matured outcomes: {performance['verdict']}, on {performance['counts']['events']} events{auroc or ''}")
        print(*(f"  ALARM {alarm}" for alarm in it["alarms"]) if it["alarms"] else ["  no alarms"], sep="\n")
    raise typer.Exit(REFUSED if any(it["alarms"] for it in found) else 0)


@app.command()
def check(
    model: ModelArgument,
    bundle: BundleArgument = None,
    site: SiteOption = Path(),
    patients: Annotated[int, typer.Option(min=1, help="How many histories to try.")] = 50,
) -> None:
    """Check that a model keeps the contract, on this site's histories."""
    from itertools import islice

    from wardwire.engine.conformance import check_model
    from wardwire.engine.replay import cohort
    from wardwire.engine.roster import Roster

    with common.open_site(site) as opened:
        roster, mapper = Roster(opened), opened.settle_maps()
        chosen = roster.model(model)
        histories = progress(islice(cohort(opened, chosen, mapper, whole=True), patients), "patients")
        checked, broken = check_model(chosen, roster.usable(model, bundle), mapper, histories)
    print(*broken, f"{checked:,} scored decisions checked, {len(broken)} rules broken", sep="\n")
    raise typer.Exit(REFUSED if broken else 0)
