"""`wardwire explain`: accounting for a result, or for the lack of one."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from wardwire.cli import common
from wardwire.cli.common import REFUSED, JsonOption, SiteOption

app = typer.Typer()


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
        opened.audit("read results", versions[0]["patient"] if versions else subject)
    for it in found:
        lines = [json.dumps(it)] if as_json else _account(it) if versions else _standing(it)
        print(*(lines if as_json else map(common.printable, lines)), sep="\n")
    raise typer.Exit(REFUSED if any(it["reproduced"] is False for it in versions) else 0)


def _said(result: dict[str, Any]) -> str:
    if "reason" in result:
        return f"{result['type'].replace('_', ' ')}, because {result['reason']}"
    if result.get("is_calibrated") is False:
        return f"band {result['band']}, with no probability"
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
