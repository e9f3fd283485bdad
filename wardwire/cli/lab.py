"""`wardwire lab`: the bench's tasks, and the reports on a dilution model."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wardwire.cli import common
from wardwire.cli.common import REFUSED, WRONG_CALL, JsonOption, SiteOption, fail, progress, say

if TYPE_CHECKING:
    from wardwire.engine.site import Site
    from wardwire.models.bundle import Bundle
    from wardwire.models.dilution.model import SampleDilution

app = typer.Typer(help="Bench tasks, and turnaround and verification reports.", no_args_is_help=True)

Task = Annotated[int, typer.Argument(min=1, max=2**62, help="From `lab tasks`.")]
By = Annotated[str, typer.Option(metavar="NAME", help="Who did it.")]
ModelOption = Annotated[str, typer.Option(metavar="NAME", help="For another analyte's model.")]
BundleOption = Annotated[str | None, typer.Option(metavar="ID", help="By default the one in use.")]
OutOption = Annotated[Path | None, typer.Option(metavar="HTML", dir_okay=False, help="By default in reports/.")]


@app.command()
def tasks(site: SiteOption = Path(), as_json: JsonOption = False) -> None:
    """Print the dilutions to make by hand, and the results to hold."""
    from wardwire.engine.tasks import open_tasks

    with common.open_site(site) as opened, opened.database.read() as connection:
        common.print_rows(open_tasks(connection, opened.now(connection)), as_json)


def _close(site: Path, task: int, by: str, *, is_done: bool) -> None:
    from wardwire.engine.tasks import close

    if not by.strip():
        fail("--by needs a name", WRONG_CALL)
    with common.open_site(site) as opened:
        close(opened, task, by.strip(), is_done=is_done)
    print(f"task {task} is {'done' if is_done else 'declined'}")


@app.command()
def confirm(task: Task, by: By, site: SiteOption = Path()) -> None:
    """Record that a task has been done. For a dilution, the analyzer is then told to make none of its own."""
    _close(site, task, by, is_done=True)


@app.command()
def decline(task: Task, by: By, site: SiteOption = Path()) -> None:
    """Record that a task will not be done."""
    _close(site, task, by, is_done=False)


def _model(site: "Site", name: str, bundle: str | None) -> tuple["SampleDilution", "Bundle"]:
    from wardwire.engine.roster import Roster
    from wardwire.models.dilution.model import SampleDilution

    roster = Roster(site)
    roster.states()
    if not isinstance(model := roster.model(name), SampleDilution):
        fail(f"{name} is not a dilution model", WRONG_CALL)
    return model, roster.usable(name, bundle)


def _save(site: Path, page: str, report: dict[str, Any], out: Path | None) -> None:
    from wardwire.reports.pages import render

    path = out or site / "reports" / f"{report['model']}-{report['bundle']}" / f"{page}.html"
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.write_text(render(page, **report), "utf-8")
    say(f"written to {path}")


@app.command()
def turnaround(
    site: SiteOption = Path(),
    model: ModelOption = "dilution",
    bundle: BundleOption = None,
    out: OutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Estimate turnaround times from the site's history: with no model, with the simple rule, and with the model."""
    from wardwire.engine.replay import cohort
    from wardwire.reports.turnaround import turnaround as estimate

    with common.open_site(site) as opened:
        chosen, tested = _model(opened, model, bundle)
        report = estimate(opened, chosen, tested, progress(cohort(opened, chosen, opened.settle_maps()), "patients"))
    if not report["samples"]:
        fail("there is no order with a result to report on; see `wardwire maps coverage`", REFUSED)
    _save(site, "turnaround", report, out)
    policies = report["policies"]
    if as_json:
        print(json.dumps(report))
    else:
        common.print_table(
            ("", *policies), ((name, *(it[name] for it in policies.values())) for name in policies["model"])
        )


@app.command()
def verify(
    site: SiteOption = Path(), model: ModelOption = "dilution", bundle: BundleOption = None, out: OutOption = None
) -> None:
    """Run boundary cases through the engine, and write a record for the lab director to sign. Sends nothing."""
    from wardwire.reports.verification import verify as run_cases

    with common.open_site(site) as opened:
        report = run_cases(opened, *_model(opened, model, bundle))
    _save(site, "verification", report, out)
    common.print_table(
        ("case", "expected", "actual"),
        ((it["case"], it["expected"], "the same" if it["agrees"] else it["actual"]) for it in report["cases"]),
    )
    raise typer.Exit(0 if all(it["agrees"] for it in report["cases"]) else REFUSED)
