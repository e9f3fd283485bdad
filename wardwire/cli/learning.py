"""Commands that learn from a site's history and account for its results: train, backtest and explain."""

import json
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wardwire.cli import common
from wardwire.cli.common import REFUSED, WRONG_CALL, JsonOption, ModelArgument, SiteOption, fail, progress, say

if TYPE_CHECKING:
    from wardwire.engine.cases import Cohort, Step
    from wardwire.engine.registry import Deployment
    from wardwire.engine.site import Site

app = typer.Typer()

LabelsOption = Annotated[
    Path | None, typer.Option(metavar="CSV", exists=True, dir_okay=False, help="Outcomes, in place of the feed's.")
]
UntilOption = Annotated[str | None, typer.Option(metavar="TIME", help="Use only what was known by then.")]
JobsOption = Annotated[int, typer.Option(metavar="N", min=0, help="Processes to use; 0 is one for each core.")]
DaskOption = Annotated[str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler to run on instead.")]


class SplitChoice(StrEnum):
    PATIENT = "patient"
    TIME = "time"


def _gather(site: "Site", deployment: "Deployment", labels: Path | None, until: str | None) -> tuple["Cohort", str]:
    """The cases, and where their outcomes are from."""
    from wardwire.engine import cases, replay
    from wardwire.engine.labels import Labels

    common.warn_of_unapplied_maps(site)
    model = deployment.model
    labels = labels or (site.folder / model.settings.labels if model.settings.labels else None)
    outcomes = Labels.read(site, labels) if labels else None
    if outcomes and outcomes.unknown_patients:
        say(f"{labels}: {outcomes.unknown_patients:,} rows name a patient whom this site does not know")
    histories = progress(replay.cohort(site, model, site.settle_maps()), "patients")
    cohort = cases.gather(site, deployment, histories, outcomes, common.parse_time(until, site.zone, "--until"))
    return cohort, labels.name if labels else "the feed"


def _print_attrition(steps: Iterable["Step"]) -> None:
    print(f"{'patients':>9}  {'decisions':>9}")
    for it in steps:
        for reason, total in it.left_out.items():
            print(f"{'':24}{total:,} left out, because {reason}")
        print(f"{it.patients:9,}  {'' if it.decisions is None else format(it.decisions, ','):>9}  {it.text}")


@app.command()
def train(
    model: ModelArgument,
    site: SiteOption = Path(),
    labels: LabelsOption = None,
    split: Annotated[
        SplitChoice, typer.Option(help="Keep back patients at random, or the latest.")
    ] = SplitChoice.PATIENT,
    held_out: Annotated[float, typer.Option(min=0, max=0.9, help="The share of patients kept back.")] = 0.3,
    start_from: Annotated[str | None, typer.Option("--from", metavar="BUNDLE", help="A bundle's id or folder.")] = None,
    variant: Annotated[str, typer.Option(metavar="NAME", help="For a model that has several forms.")] = "",
    until: UntilOption = None,
    seed: Annotated[int, typer.Option(min=0, max=2**31)] = 0,
    device: Annotated[str, typer.Option(help="For torch, such as cpu or cuda.")] = "cpu",
    jobs: JobsOption = 0,
    dask: DaskOption = None,
) -> None:
    """Train a new bundle on the site's timelines. It does not run until it is put in shadow or promoted."""
    from wardwire.engine import cases, registry, training
    from wardwire.engine.roster import Roster
    from wardwire.mappings.catalogue import shipped
    from wardwire.models.bundle import Bundle
    from wardwire.models.contract import Training

    with common.open_site(site) as opened, cases.workers(jobs or -1, dask):
        roster, parent = Roster(opened), None
        chosen = roster.model(model)
        if variant and variant not in chosen.variants:
            fail(f'{model} has no variant "{variant}"; it has {", ".join(chosen.variants) or "none"}', WRONG_CALL)
        if start_from:
            roster.states()
            parent = Bundle.load(Path(start_from)) if Path(start_from).is_dir() else roster.bundle(model, start_from)
            registry.check_suits(chosen, parent, shipped())
        cohort, _ = _gather(opened, registry.Deployment(chosen, None, "shadow"), labels, until)
        labelled, attrition = cohort.labelled(cases.patient_records(opened))
        examples, sides = training.split_off(
            opened, labelled, training.Split("time" if split == "time" else "patient", held_out)
        )
        _print_attrition(attrition + sides)
        if not examples:
            fail("no decision is left to train on; the table shows where they were lost", REFUSED)
        say(f"training on {device}")
        try:
            bundle = training.train(opened, chosen, examples, Training(seed, parent, device, variant))
        except ModuleNotFoundError as error:
            fail(f"training needs {error.name}; install Wardwire with its train extra", WRONG_CALL)
    for name, value in bundle.manifest.metrics.items():
        print(f"{name.replace('_', ' ')}: {value:g}")
    print(f"bundle {bundle.id}")
    say(f"next: wardwire backtest {model} --bundle {bundle.id}")


@app.command()
def backtest(
    model: ModelArgument,
    site: SiteOption = Path(),
    bundle: Annotated[str | None, typer.Option(metavar="ID", help="By default the model's newest.")] = None,
    labels: LabelsOption = None,
    until: UntilOption = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", file_okay=False, help="By default in reports/.")] = None,
    jobs: JobsOption = 0,
    dask: DaskOption = None,
) -> None:
    """Replay history through a bundle, on patients that it was not trained on, and write a report."""
    import msgspec

    from wardwire.engine import backtest as judging
    from wardwire.engine import cases
    from wardwire.engine.registry import Deployment
    from wardwire.engine.roster import Roster
    from wardwire.models.evaluation import PASSED
    from wardwire.reports import pages, seismometer

    with common.open_site(site) as opened, cases.workers(jobs or -1, dask):
        roster = Roster(opened)
        roster.states()
        chosen, tested = roster.model(model), roster.usable(model, bundle or next(reversed(roster.stored(model)), None))
        cohort, labels_from = _gather(opened, Deployment(chosen, tested, "shadow"), labels, until)
        report, judged = judging.backtest(opened, chosen, tested, cohort, labels_from=labels_from)
        judging.keep_report(opened, "backtest", report)
        folder = out or opened.folder / "reports" / f"{model}-{tested.id}"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / "report.json").write_bytes(msgspec.json.format(msgspec.json.encode(report), indent=1))
        (folder / "report.html").write_text(pages.render("backtest", **report), "utf-8")
        seismometer.export(folder, report, judged, opened.secret)
    _print_attrition(cases.Step(**it) for it in report["attrition"])
    for it in report["criteria"]:
        print(f"{'met' if it['met'] else 'NOT MET':8} {it['criterion']}: {it['found']}")
    print(f"bundle {tested.id}: {report['verdict']}; see {folder / 'report.html'}")
    raise typer.Exit(0 if report["verdict"] == PASSED else REFUSED)


@app.command()
def explain(
    subject: Annotated[str, typer.Argument(metavar="ID|PATIENT", help="A result's id, or a patient.")],
    site: SiteOption = Path(),
    as_json: JsonOption = False,
) -> None:
    """Account for a result, and work it out again; or list a patient's results, and say why there are none."""
    from wardwire.engine import explaining

    with common.open_site(site) as opened:
        versions = explaining.explain_result(opened, subject.rpartition("/")[2])
        found = versions or explaining.explain_patient(opened, subject)
    for it in found:
        lines = [json.dumps(it)] if as_json else _account(it) if versions else _standing(it)
        print(*(lines if as_json else map(common.printable, lines)), sep="\n")
    raise typer.Exit(REFUSED if any(it["reproduced"] is False for it in versions) else 0)


def _said(result: dict[str, Any]) -> str:
    if "reason" in result:
        return f"{result['type'].replace('_', ' ')}, because {result['reason']}"
    chance = f"{100 * result['probability']:.2f}%" if "probability" in result else result["rationale"]
    return f"1:{result['factor']}, {chance}" if "factor" in result else chance


def _standing(it: dict[str, Any]) -> list[str]:
    state = f"no current score, because {it['why_no_score']}" if it["why_no_score"] else "has a current score"
    results = (f"  {one['id']}  {one['decided_at']}  {one['model']}: {_said(one['result'])}" for one in it["results"])
    return [f"{it['model']} ({it['mode']}): {state}", *results]


def _account(it: dict[str, Any]) -> list[str]:
    again = "found by the engine, so there is nothing to recompute"
    if it["recomputed"]:
        again = f"{_said(it['recomputed'])}: {'the same' if it['reproduced'] else 'DIFFERENT'}"
    sent = (
        f"{one['destination']}: {one['state']} after {one['attempts']} attempts {one['detail']}"
        for one in it["deliveries"]
    )
    messages = (
        f"  entry {one['entry']}  {one['received_at']}  {one['source']}  {one['type']}  {one['control_id']}"
        for one in it["messages"]
    )
    return [
        f"{it['model']} {it['id']}, for {it['patient']} at {it['decided_at']}",
        f"result        {_said(it['result'])}" + (" (an alert)" if it["is_alert"] else ""),
        f"recomputed    {again}",
        f"versions      bundle {it['bundle']}, maps {it['map_version']}, journal through entry {it['journal_through']}",
        f"delivery      {'; '.join(sent) or 'not sent'}",
        "contributors  " + ", ".join(f"{name} {100 * change:+.1f}" for name, change in it["contributors"].items()),
        "features      "
        + ", ".join(f"{name} {value:g}" for name, value in it["features"].items() if value or "=" not in name),
        "messages",
        *messages,
        "",
    ]
