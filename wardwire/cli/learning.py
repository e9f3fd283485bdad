"""Commands that learn from a site's history: train, compare and backtest."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wardwire.cli import common
from wardwire.cli.common import REFUSED, WRONG_CALL, ModelArgument, SiteOption, fail, progress, say

if TYPE_CHECKING:
    from wardwire.engine.cases import Case, Cohort, Step
    from wardwire.engine.registry import Deployment
    from wardwire.engine.site import Site
    from wardwire.engine.training import Split
    from wardwire.models.bundle import Bundle
    from wardwire.models.contract import Example, Table

app = typer.Typer()

LabelsOption = Annotated[
    Path | None, typer.Option(metavar="CSV", exists=True, dir_okay=False, help="Outcomes, in place of the feed's.")
]
UntilOption = Annotated[str | None, typer.Option(metavar="TIME", help="Use only what was known by then.")]
JobsOption = Annotated[int, typer.Option(metavar="N", min=0, help="Processes to use; 0 is one for each core.")]
DaskOption = Annotated[str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler to run on instead.")]
WithOption = Annotated[
    list[Path] | None,
    typer.Option("--with", metavar="DIR", exists=True, help="Another site to learn from too; may be repeated."),
]
FromOption = Annotated[str | None, typer.Option("--from", metavar="BUNDLE", help="A bundle's id or folder.")]
HeldOutOption = Annotated[float, typer.Option(min=0, max=0.9, help="The share of patients kept back.")]
SeedOption = Annotated[int, typer.Option(min=0, max=2**31)]
DeviceOption = Annotated[str, typer.Option(help="For torch, such as cpu or cuda.")]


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


def _print_tables(tables: Iterable["Table"]) -> None:
    for table in tables:
        print(f"\n{table.title}\n{table.note}")
        common.print_table(table.columns, table.rows)


def _parent(site: "Site", model: str, name: str | None) -> "Bundle | None":
    from wardwire.engine.registry import check_suits
    from wardwire.engine.roster import Roster
    from wardwire.mappings.catalogue import shipped
    from wardwire.models.bundle import Bundle

    if not name:
        return None
    roster = Roster(site)
    roster.states()
    parent = Bundle.load(Path(name)) if Path(name).is_dir() else roster.bundle(model, name)
    check_suits(roster.model(model), parent, shipped())
    return parent


def _sides(
    site: "Site", model: str, labels: Path | None, until: str | None, split: "Split"
) -> tuple[list["Case"], list["Case"]]:
    """The cases to train on, and those kept back."""
    from wardwire.engine import cases, registry, training
    from wardwire.engine.roster import Roster

    cohort, _ = _gather(site, registry.Deployment(Roster(site).model(model), None, "shadow"), labels, until)
    labelled, attrition = cohort.labelled(cases.patient_records(site))
    chosen, sides = training.split_off(site, labelled, split)
    _print_attrition(attrition + sides)
    if not chosen:
        fail(f"no decision at {site.folder} is left to train on; the table shows where they were lost", REFUSED)
    patients = {case.patient for case in chosen}
    return chosen, [case for case in labelled if case.patient not in patients]


def _foreign(site: "Site", others: list[Path], model: str, until: str | None, split: "Split") -> list["Example"]:
    """Each other site's own training side, made under its own maps and labels."""
    examples: list[Example] = []
    secrets, names = {site.secret}, [it.resolve().name for it in others]
    for folder, name in zip(others, names, strict=True):
        with common.open_site(folder) as other:
            if other.secret in secrets:
                fail(f"{folder} is this site, or a copy of a site that is already named", WRONG_CALL)
            if other.is_test and not site.is_test:
                fail(f"{folder} is a test site, and a production site cannot learn from it", REFUSED)
            secrets.add(other.secret)
            print(f"at {folder}")
            source = name if names.count(name) == 1 else str(folder)
            examples += [case.example(source) for case in _sides(other, model, None, until, split)[0]]
    return examples


@contextmanager
def _needing_extras() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        fail(
            f"this needs {error.name}; install Wardwire with its train extra, or for `compare` its compare extra",
            WRONG_CALL,
        )


@app.command()
def train(
    model: ModelArgument,
    site: SiteOption = Path(),
    labels: LabelsOption = None,
    split: Annotated[
        SplitChoice, typer.Option(help="Keep back patients at random, or the latest.")
    ] = SplitChoice.PATIENT,
    held_out: HeldOutOption = 0.3,
    start_from: FromOption = None,
    others: WithOption = None,
    source_indicator: Annotated[bool, typer.Option("--source-indicator", help="Tell it each example's site.")] = False,
    variant: Annotated[str, typer.Option(metavar="NAME", help="For a model that has several forms.")] = "",
    until: UntilOption = None,
    seed: SeedOption = 0,
    device: DeviceOption = "cpu",
    jobs: JobsOption = 0,
    dask: DaskOption = None,
) -> None:
    """Train a new bundle on the site's timelines. It does not run until it is put in shadow or promoted."""
    from wardwire.engine import cases, training
    from wardwire.engine.roster import Roster
    from wardwire.models.contract import Training

    with common.open_site(site) as opened, cases.workers(jobs or -1, dask):
        chosen, how = Roster(opened).model(model), training.Split("time" if split == "time" else "patient", held_out)
        if variant and variant not in chosen.variants:
            fail(f'{model} has no variant "{variant}"; it has {", ".join(chosen.variants) or "none"}', WRONG_CALL)
        if source_indicator and not (others and chosen.can_mark_sources and not start_from):
            fail("--source-indicator needs --with, no --from, and a model that can take it, such as ileus", WRONG_CALL)
        options = Training(seed, _parent(opened, model, start_from), device, variant, source_indicator)
        own, foreign = _sides(opened, model, labels, until, how)[0], _foreign(opened, others or [], model, until, how)
        say(f"training on {device}")
        with _needing_extras():
            bundle = training.train(opened, chosen, own, options, foreign)
    for name, value in bundle.manifest.metrics.items():
        print(f"{name.replace('_', ' ')}: {value:g}")
    print(f"bundle {bundle.id}")
    say(f"next: wardwire backtest {model} --bundle {bundle.id}")


@app.command()
def compare(
    model: ModelArgument,
    site: SiteOption = Path(),
    others: WithOption = None,
    start_from: FromOption = None,
    labels: LabelsOption = None,
    held_out: HeldOutOption = 0.3,
    until: UntilOption = None,
    seed: SeedOption = 0,
    device: DeviceOption = "cpu",
    jobs: JobsOption = 0,
    dask: DaskOption = None,
) -> None:
    """Compare ways to train a model, and its paper's baselines, on this site's kept-back patients. Stores no bundle."""
    from wardwire.engine import cases, training
    from wardwire.engine.roster import Roster
    from wardwire.models.contract import Training
    from wardwire.reports import pages

    with common.open_site(site) as opened, cases.workers(jobs or -1, dask):
        chosen, how = Roster(opened).model(model), training.Split("patient", held_out)
        options = Training(seed, _parent(opened, model, start_from), device)
        own, kept_back = _sides(opened, model, labels, until, how)
        seen = training.trained_on(opened, options.start_from.id) if options.start_from else set()
        test = [case.example() for case in kept_back if seen.isdisjoint(case.aliases)]
        if len({example.label for example in test}) < 2:
            fail("the patients who are kept back must include some with the outcome and some without", REFUSED)
        examples = [case.example() for case in own] + _foreign(opened, others or [], model, until, how)
        with _needing_extras():
            tables = chosen.compare(examples, test, options)
    _print_tables(tables)
    (path := site / "reports" / f"{model}-comparison.html").parent.mkdir(mode=0o700, exist_ok=True)
    kind = "test" if opened.is_test else "production"
    path.write_text(pages.render("comparison", outcome=chosen.outcome.display, site=kind, tables=tables), "utf-8")
    say(f"written to {path}")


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
    from wardwire.models.contract import Table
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
    _print_tables(Table(**it) for it in report["tables"])
    for it in report["criteria"]:
        print(f"{'met' if it['met'] else 'NOT MET':8} {it['criterion']}: {it['found']}")
    print(f"bundle {tested.id}: {report['verdict']}; see {folder / 'report.html'}")
    raise typer.Exit(0 if report["verdict"] == PASSED else REFUSED)
