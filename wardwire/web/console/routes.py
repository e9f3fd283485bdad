"""The console's addresses, and what each one needs and records."""

from collections.abc import Callable
from importlib.resources import files
from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from wardwire.engine import dead_letters, repairs, tasks
from wardwire.engine.roster import Roster
from wardwire.engine.site import Site
from wardwire.engine.store.audit import ACTOR
from wardwire.reports.pages import render
from wardwire.web.bodies import Bodies
from wardwire.web.console import bench, mappings, messages, models, overview, patients
from wardwire.web.console.pages import HEADERS, page, see_other
from wardwire.web.guard import COOKIE, SESSION_SECONDS, Guard, refuse_other_origins

Number = Annotated[int, Path(ge=1, le=2**62)]
Text = Annotated[str, Query(max_length=300, pattern=r"^[^\x00]*$")]
_STYLE = (files(__package__) / "console.css").read_bytes()
_LONGEST_FORM = 16 * 1024


def console_routes(site: Site, guard: Guard, bodies: Bodies) -> APIRouter:
    router, roster = APIRouter(), Roster(site)

    async def form(request: Request) -> dict[str, str]:
        return dict(
            parse_qsl((await bodies.read(request, _LONGEST_FORM)).raw.decode("utf-8", "replace").replace("%00", ""))
        )

    @router.get("/console.css")
    async def style() -> Response:
        return Response(_STYLE, media_type="text/css", headers={"Cache-Control": "max-age=300"})

    @router.post("/sign-in")
    async def sign_in(request: Request) -> Response:
        refuse_other_origins(request)
        holder = await guard.with_token(token := (await form(request)).get("token", "").strip())
        if holder is None or not holder.may("viewer"):
            return page(site, request, "sign_in", 401, problem="That is not a viewer's or an operator's token.")
        ACTOR.set(holder.name)
        await run_in_threadpool(site.audit, "sign in")
        response = see_other("/")
        response.set_cookie(
            COOKIE,
            guard.session(token),
            SESSION_SECONDS,
            secure=request.url.scheme == "https",
            httponly=True,
            samesite="strict",
        )
        return response

    @router.get("/sign-in")
    async def sign_in_again() -> Response:
        return see_other("/")

    @router.post("/sign-out")
    async def sign_out(request: Request) -> Response:
        refuse_other_origins(request)
        (response := see_other("/")).delete_cookie(COOKIE)
        return response

    router.include_router(_reading(site, roster), dependencies=[Depends(guard.requires("viewer"))])
    router.include_router(_changing(site, roster, form), dependencies=[Depends(guard.requires("operator"))])
    return router


def _reading(site: Site, roster: Roster) -> APIRouter:
    router = APIRouter()

    def shown_models(request: Request) -> list[str]:
        return [name for name, it in site.models.items() if request.state.holder.sees_distress or not it.is_sensitive]

    @router.get("/")
    def home(request: Request) -> Response:
        return page(site, request, "overview", **overview.overview(site))

    @router.get("/ward")
    def ward(request: Request, model: Text = "") -> Response:
        return page(site, request, "ward", **patients.ward(site, shown_models(request), model))

    @router.get("/patient")
    def patient(
        request: Request, id: Text, as_of: Text = "", days: Annotated[int, Query(ge=1, le=3660)] = 7
    ) -> Response:
        return page(site, request, "patient", **patients.chart(site, shown_models(request), id.strip(), as_of, days))

    @router.get("/results/{name}")
    def result(request: Request, name: Annotated[str, Path(pattern="^[0-9a-f]{32}$")]) -> Response:
        return page(site, request, "result", **patients.result(site, shown_models(request), name))

    @router.get("/bench")
    def lab_bench(request: Request) -> Response:
        return page(site, request, "bench", **bench.bench(site))

    @router.get("/messages")
    def search(
        request: Request,
        q: Text = "",
        source: Text = "",
        held: bool = False,
        before: Annotated[int, Query(ge=0, le=2**62)] = 0,
    ) -> Response:
        return page(site, request, "messages", **messages.search(site, q.strip(), source, held, before))

    @router.get("/messages/{seq}")
    def message(request: Request, seq: Number) -> Response:
        return page(site, request, "message", **messages.message(site, seq))

    @router.get("/deliveries")
    def deliveries(request: Request) -> Response:
        with site.database.read() as connection:
            letters = [it for it in dead_letters.listed(connection, 200) if it["model"] in shown_models(request)]
        site.audit("read dead letters", *(it["patient"] for it in letters))
        return page(site, request, "deliveries", letters=letters)

    @router.get("/mappings")
    def worklist(request: Request) -> Response:
        return page(site, request, "mappings", **mappings.worklist(site))

    @router.get("/mappings/preview")
    def preview(request: Request) -> Response:
        return page(site, request, "preview", **mappings.preview(site, shown_models(request)))

    @router.get("/models")
    def cards(request: Request) -> Response:
        return page(site, request, "models", cards=models.cards(site, roster))

    @router.get("/reports/{number}")
    def report(number: Number) -> Response:
        policy = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"}
        return Response(
            render("backtest", **models.report(site, number)), headers=HEADERS | policy, media_type="text/html"
        )

    return router


def _changing(site: Site, roster: Roster, form: Callable[..., object]) -> APIRouter:
    router = APIRouter()

    @router.post("/tasks/{number}/{action}")
    def close_task(number: Number, action: str) -> Response:
        tasks.close(site, number, ACTOR.get(), is_done=_choice(action, "confirm", "decline"))
        return see_other("/bench")

    @router.post("/messages/{seq}/{action}")
    def repair(seq: Number, action: str) -> Response:
        (repairs.reprocess if _choice(action, "reprocess", "dismiss") else repairs.dismiss)(site, [seq])
        return see_other(f"/messages/{seq}")

    @router.post("/deliveries/{letter}/{action}")
    def settle(request: Request, letter: Number, action: str) -> Response:
        dead_letters.settle(
            site,
            letter,
            resend=_choice(action, "resend", "dismiss"),
            may_be_sensitive=request.state.holder.sees_distress,
        )
        return see_other("/deliveries")

    @router.post("/mappings/approve")
    def approve(fields: Annotated[dict[str, str], Depends(form)]) -> Response:
        mappings.approve(site, fields)
        return see_other("/mappings")

    @router.post("/mappings/apply")
    def apply(fields: Annotated[dict[str, str], Depends(form)]) -> Response:
        mappings.apply(site, fields.get("version", ""))
        return see_other("/mappings")

    @router.post("/models/{name}/stop")
    def stop(name: str) -> Response:
        roster.stop(name)
        return see_other("/models")

    return router


def _choice(action: str, yes: str, no: str) -> bool:
    if action not in (yes, no):
        raise HTTPException(404, f"choose {yes} or {no}")
    return action == yes
