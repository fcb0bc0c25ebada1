"""The routes, `POST /execute` and `GET /health`, and the statuses of their errors."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import traceback
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from kcoral_jupyter import errors, home
from kcoral_jupyter.errors import ConnectError, KCoralError, RequestError, SessionEnded, TokenError
from kcoral_jupyter.jobs.execution import Execution
from kcoral_jupyter.jobs.health import as_health
from kcoral_jupyter.jobs.instructions import JsonWithBlobs
from kcoral_jupyter.jobs.result import ProgramResult
from kcoral_jupyter.link.admin import Describe, Resources, Validate
from kcoral_server.http.answer import SpooledExecution
from kcoral_server.http.blobs import BlobCache
from kcoral_server.http.body import BodyReader
from kcoral_server.http.caller import Caller
from kcoral_server.http.process import ChildArgs
from kcoral_server.http.program import StockProgram, refuse
from kcoral_server.tokens import Keyring

_UUID = re.compile("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_LONGEST_WAIT = 1800
_LONGEST_MESSAGE = 2000
_MOST_JOBS = 4096
_ERROR_HEADERS = {401: {"WWW-Authenticate": 'Basic realm="kcoral"'}, 503: {"Retry-After": "1"}}


def create_app(args: ChildArgs) -> Router:
    app = _App(args)
    routes = [Route("/execute", app, methods=["POST"]), Route("/health", app, methods=["GET"])]
    return Router(routes, redirect_slashes=False)


class _App:
    """An ASGI application for both routes. Each program is a job of its user's, on a thread."""

    def __init__(self, args: ChildArgs) -> None:
        self._args = args
        self._keyring = Keyring()
        self._threads = ThreadPoolExecutor(_MOST_JOBS, "job")
        self._parsing = defaultdict[str, asyncio.Lock](asyncio.Lock)
        """By owner. With one program parsed at a time, more requests cost the others no more."""
        self._requests = args.cache / "requests"
        for folder in self._requests.glob("*-*"):  # A process that was killed has left these.
            pid = folder.name.partition("-")[0]
            if pid.isdecimal() and (int(pid) == os.getpid() or not psutil.pid_exists(int(pid))):
                shutil.rmtree(folder, ignore_errors=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Check a request's key, carry it out, and answer any error."""
        request = Request(scope, receive)
        given = ",".join(request.headers.getlist("x-request-id"))
        id = given if _UUID.fullmatch(given) else str(uuid.uuid4())
        authorization = request.headers.get("authorization", "")
        async with contextlib.AsyncExitStack() as stack:  # It is closed once the answer has gone.
            try:
                caller = Caller(self._args.endpoint, self._keyring, authorization)
                if request.method == "POST":
                    response = await self._execute(request, caller, id, stack)
                else:
                    info = await run_in_threadpool(caller.ask, Describe())
                    response = JSONResponse(as_health(info))
            except ClientDisconnect:
                return
            except Exception as error:
                response = _error_response(error, id)
            response.headers["X-Request-ID"] = id
            with contextlib.suppress(ClientDisconnect):
                await response(scope, receive, send)

    async def _execute(
        self, request: Request, caller: Caller, id: str, stack: contextlib.AsyncExitStack
    ) -> Response:
        folder = home.make_private(self._requests / f"{os.getpid()}-{uuid.uuid4().hex}")
        stack.push_async_callback(run_in_threadpool, shutil.rmtree, folder, True)
        declared_size = int(request.headers.get("content-length", 0))
        body = BodyReader(request.headers.get("content-type", ""), declared_size, folder)
        with contextlib.closing(body):
            async for piece in request.stream():
                if piece:
                    await run_in_threadpool(body.write, piece)
        async with self._parsing[caller.user.owner]:
            program = await run_in_threadpool(StockProgram, body.program())
        if missing := await run_in_threadpool(self._gather, program, body, caller, folder):
            miss = {"status": "CACHE_MISS", "request_id": id, "missing_blobs": missing}
            return JSONResponse(miss)
        payload = JsonWithBlobs(program.text, [folder / digest for digest in program.blobs])
        # A node's own cache saves the way there. On this machine it would be a second copy.
        payload.is_worth_caching = bool(self._args.settings.ray)
        spool = stack.enter_context((folder / "results").open("w+b"))
        execution = SpooledExecution(program, payload, spool, id)
        result = await self._run(request, caller, execution)
        return await run_in_threadpool(execution.response, result)

    def _gather(
        self, program: StockProgram, body: BodyReader, caller: Caller, folder: Path
    ) -> list[str]:
        """Check the program's blobs, and put them in `folder`. Returns the missing digests."""
        needed = program.blobs
        if unused := body.blobs - needed.keys():
            refuse(f"The blob {min(unused)} is unreferenced: no instruction uploads it.")
        cached = self._args.cache / home.user_name(caller.user.owner)
        cache = BlobCache(cached, self._args.settings.cache_bytes)
        present = [each for each in needed if each in body.blobs or cache.link(each, folder)]
        sizes = {each: (folder / each).stat().st_size for each in present}
        program.check_sizes(sizes)
        cache.keep([folder / each for each in body.blobs])
        return [each for each in needed if each not in sizes]

    async def _run(self, request: Request, caller: Caller, execution: Execution) -> ProgramResult:
        """Wait for a job, and give it up if the client hangs up, or if the queue takes too long."""
        loop = asyncio.get_running_loop()
        job = loop.run_in_executor(self._threads, _run_job, caller, execution)
        hang_up = asyncio.ensure_future(request.receive())  # After the body, nothing else comes.
        either: set[asyncio.Future[Any]] = {job, hang_up}
        try:
            await asyncio.wait(either, timeout=_LONGEST_WAIT, return_when=asyncio.FIRST_COMPLETED)
            if execution.has_worker:
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if job.done():
                return job.result()
            execution.abandon()
            await asyncio.gather(job, return_exceptions=True)
            raise RequestError(f"No worker became free in {_LONGEST_WAIT} s.", 503, "busy")
        finally:
            hang_up.cancel()


def _run_job(caller: Caller, execution: Execution) -> ProgramResult:
    """Run a job, and tell apart the reasons for which the server may refuse or end it."""
    try:
        return execution.run(caller)
    except KeyboardInterrupt:  # It would stop the event loop.
        raise ClientDisconnect from None
    except (ConnectError, SessionEnded) as error:
        caller.check_key()
        if isinstance(error, ConnectError):
            try:
                caller.ask(Validate(Resources(gpus=execution.limits.gpus)))
            except ConnectError as refusal:
                caller.ask(Describe())  # This raises if the server is merely out of reach.
                refuse(str(refusal))
        raise


def _error_response(error: Exception, id: str) -> Response:
    match error:
        case RequestError(status_code=int(status), kind=str(kind)):
            pass
        case TokenError():
            status = 401
            kind = "unauthorized"
        case ConnectError() | SessionEnded():
            status = 503
            kind = "busy"
        case _:
            status = 500
            kind = "engine"
            if not isinstance(error, KCoralError | OSError):
                traceback.print_exception(error)
    problem = {"kind": kind, "message": errors.describe(error)[:_LONGEST_MESSAGE]}
    text = json.dumps({"status": "ERROR", "request_id": id, "error": problem})
    return Response(text, status, _ERROR_HEADERS.get(status), "application/json")
