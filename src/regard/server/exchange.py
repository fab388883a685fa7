"""The life of one request: its place in the queue, its body, its answer, and what happens if the client leaves."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import pydantic_core
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from regard.engine.jobs import Caller
from regard.server.bodies import Body
from regard.server.metrics import Metrics
from regard.server.refusals import Refusal
from regard.server.served import Served, pick
from regard.server.settings import BODY_SECONDS, MAX_BODY

Json = dict[str, Any]
Answer = Json | AsyncGenerator[Json]

CLIENT_LEFT = 499  # as nginx counts it


class Service:
    """What all requests share. Only the event loop changes it."""

    def __init__(self, models: Mapping[str, Served], max_requests: int) -> None:
        self.models, self.metrics, self.is_ready = models, Metrics(models), False
        self.threads = ThreadPoolExecutor(max_requests, "regard-request")  # they are made as they are needed
        self.inspector = ThreadPoolExecutor(1, "regard-inspect")  # one report at a time, since each holds a whole pass
        self._max_requests, self._in_flight = max_requests, 0
        self.metrics.in_flight.set_function(lambda: self._in_flight)

    def enter(self) -> None:
        if not self.is_ready:
            raise Refusal("The models are warming up. Wait for /health.", HTTPStatus.SERVICE_UNAVAILABLE, "not_ready")
        if self._in_flight >= self._max_requests:
            message = f"The server is at its limit of {self._max_requests} requests. Try again shortly."
            raise Refusal(message, HTTPStatus.TOO_MANY_REQUESTS, "queue_full")
        self._in_flight += 1

    def leave(self) -> None:
        self._in_flight -= 1


@dataclass(frozen=True)
class Exchange:
    """What a route works with."""

    service: Service
    served: Served
    caller: Caller
    began: float

    def in_thread[Result](
        self, task: Callable[[], Result], threads: ThreadPoolExecutor | None = None
    ) -> Awaitable[Result]:
        """Keeps the loop free. Whatever the task asks of the engine stops when the client leaves."""
        return asyncio.get_running_loop().run_in_executor(threads or self.service.threads, self.caller.run, task)

    def usage(self, prompt_tokens: int, completion_tokens: int | None = None) -> Json:
        """Counts a finished request's tokens, and gives them as the API has them."""
        counts = {"prompt": prompt_tokens} | ({} if completion_tokens is None else {"completion": completion_tokens})
        for kind, count in counts.items():
            self.service.metrics.tokens.labels(self.served.name, kind).inc(count)
        return {f"{kind}_tokens": count for kind, count in counts.items()} | {"total_tokens": sum(counts.values())}


@dataclass(frozen=True)
class Route[Asked: Body]:
    path: str
    ability: str | None
    body: type[Asked]
    answer: Callable[[Exchange, Asked], Awaitable[Answer]]


class Endpoint[Asked: Body]:
    """A route as an ASGI app. Frameworks notice a lost client only in a stream, and the work must stop in any case."""

    def __init__(self, service: Service, route: Route[Asked]) -> None:
        self._service, self._route = service, route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.perf_counter(), CLIENT_LEFT
        try:
            self._service.enter()
            try:
                body = self._route.body.parse(await _read_body(Request(scope, receive)))
                served = pick(self._service.models, body.model, self._route.ability)
                status = await self._attend(
                    Exchange(self._service, served, Caller(), began), body, scope, receive, send
                )
            finally:
                self._service.leave()
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = Refusal.of(error)
            status = refusal.status
            await refusal.response()(scope, receive, send)
        self._service.metrics.requests.labels(self._route.path, int(status)).inc()
        self._service.metrics.seconds.labels(self._route.path).observe(time.perf_counter() - began)

    async def _attend(self, exchange: Exchange, body: Asked, scope: Scope, receive: Receive, send: Send) -> int:
        answering = asyncio.ensure_future(self._answer(exchange, body, scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # after the body, the only message is that the client has gone
        status = CLIENT_LEFT
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            status = answering.result() if answering.done() else CLIENT_LEFT
            return status
        finally:
            exchange.caller.left = True
            answering.cancel()
            leaving.cancel()
            if status != HTTPStatus.OK and exchange.served.driver:
                exchange.served.driver.sweep()

    async def _answer(self, exchange: Exchange, body: Asked, scope: Scope, receive: Receive, send: Send) -> int:
        answer, status = await self._route.answer(exchange, body), HTTPStatus.OK
        if isinstance(answer, dict):
            await Response(pydantic_core.to_json(answer), media_type="application/json")(scope, receive, send)
            return status

        async def events() -> AsyncGenerator[bytes]:
            nonlocal status
            try:
                async for chunk in answer:
                    yield _event(chunk)
                yield b"data: [DONE]\n\n"
            except Exception as error:
                refusal = Refusal.of(error)
                status = refusal.status
                yield _event(refusal.body())

        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        async with contextlib.aclosing(answer), contextlib.aclosing(events()) as stream:
            await StreamingResponse(stream, headers=headers, media_type="text/event-stream").stream_response(send)
        return status


def _event(data: Json) -> bytes:
    """Escaped to ASCII, since some clients take U+2028 for the end of a line."""
    return b"data: " + pydantic_core.to_json(data, ensure_ascii=True) + b"\n\n"


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    _check_size(int(request.headers.get("content-length", 0)))
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                _check_size(len(body))
    except TimeoutError:
        raise Refusal(f"The body did not arrive within {BODY_SECONDS} s.", HTTPStatus.REQUEST_TIMEOUT) from None
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_BODY:
        message = f"The body is over the limit of {MAX_BODY >> 20} MiB. Split it into several requests."
        raise Refusal(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "body_too_large")
