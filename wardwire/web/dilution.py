"""For a middleware rule that waits for its answer: post an order or a result, or name a tube."""

import asyncio

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from wardwire.adapters.files import split_bytes
from wardwire.engine.service import NotStored, Service
from wardwire.engine.worklist import work_document
from wardwire.web.bodies import Bodies

_WAIT_SECONDS = 2


def dilution_routes(service: Service, bodies: Bodies) -> APIRouter:
    router = APIRouter()

    async def answer(specimens: list[str], problems: list[str]) -> Response:
        found = {
            it.order.key: work_document(tube, it)
            for tube in specimens
            for it in await service.work_for(tube, "", _WAIT_SECONDS)
        }
        return JSONResponse(
            {"orders": list(found.values()), "problems": problems}, 400 if problems and not found else 200
        )

    @router.get("/dilution")
    async def for_tube(specimen: str) -> Response:
        return await answer([specimen.replace("\0", "")], [])

    @router.post("/dilution")
    async def for_message(request: Request) -> Response:
        limit = service.site.config.limits.message_bytes
        body = await bodies.read(request)
        arrivals = [service.intake.receive(item) for item in ([body] if body.problem else split_bytes(body.raw, limit))]
        try:
            await service.accept(arrivals)
        except NotStored:
            return JSONResponse({"orders": [], "problems": ["it could not be stored; run the tube undiluted"]}, 503)
        charts = [chart for _, reading in arrivals for chart in reading.charts]
        problems = [str(problem) for _, reading in arrivals for problem in reading.problems]
        return await answer(await asyncio.to_thread(service.worklist.tubes_of, charts, service.clock.now()), problems)

    return router
