"""Rendering a page. Every value is escaped, and the page may load nothing but our own style sheet."""

from datetime import tzinfo
from typing import Any
from urllib.parse import urlencode

from fastapi import Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, PackageLoader, StrictUndefined, pass_context

from wardwire.engine.site import Site
from wardwire.timeline.facts import Alias
from wardwire.timeline.instants import DAWN, DAY, HOUR, MINUTE, NEVER, Instant, parse_iso, to_datetime

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_SPELLINGS = {it.lower(): it for it in "ALT AST BP BUN CRP FiO2 GCS I INR pCO2 pH pO2 PEEP PT PTT SpO2 T WBC".split()}
_UNITS = {"Cel": "°C", "mm[Hg]": "mmHg", "{score}": "", "10*3/uL": "10³/µL", "[pH]": ""}


def local(instant: Instant | str | None, zone: tzinfo, form: str = "%Y-%m-%d %H:%M") -> str:
    instant = parse_iso(instant, zone).at if isinstance(instant, str) else instant
    return "" if instant is None or not DAWN < instant < NEVER else to_datetime(instant).astimezone(zone).strftime(form)


def span(length: int) -> str:
    for unit, name in ((DAY, "d"), (HOUR, "h"), (MINUTE, "min")):
        if length >= unit * (1 if unit == MINUTE else 2):
            return f"{length // unit:,} {name}"
    return "under 1 min"


def words(name: str) -> str:
    return " ".join(_SPELLINGS.get(word.lower(), word) for word in name.replace("_", " ").split(" "))


def plain_unit(ucum: str | None) -> str:
    return _UNITS.get(ucum or "", ucum or "")


def patient_link(alias: Alias) -> str:
    return "/patient?" + urlencode({"id": f"{alias.source}|{alias}" if alias.is_resource else str(alias)})


_pages = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_pages.filters |= {
    "local": pass_context(lambda context, instant, *form: local(instant, context["zone"], *form)),
    "span": span,
    "link": patient_link,
    "thousands": "{:,}".format,
    "percent": lambda fraction: "n/a" if fraction is None else f"{100 * fraction:.1f}%",
    "words": words,
    "unit": plain_unit,
}


def page(site: Site, request: Request, name: str, status: int = 200, /, **values: Any) -> Response:
    shared = {
        "is_test": site.is_test,
        "zone": site.zone,
        "holder": getattr(request.state, "holder", None),
        "page": name,
    }
    return HTMLResponse(_pages.get_template(f"{name}.html").render(shared | values), status, HEADERS)


def see_other(path: str) -> Response:
    return RedirectResponse(path, 303, HEADERS)


def error_page(site: Site, request: Request, status: int, text: str) -> Response:
    if status == 401:
        return page(site, request, "sign_in", 401, problem="")
    return page(site, request, "error", status, text=text)
