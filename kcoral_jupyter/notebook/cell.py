"""The notebook's steps for one remote cell, in order. The worker's are in `worker/cell.py`.

Most cells cost one round trip: the request, and the values that the cell reads, go together.
"""

import time
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from kcoral_jupyter.background.follower import BackgroundCell
from kcoral_jupyter.background.messages import BOUND, INHERITED
from kcoral_jupyter.errors import SessionEnded
from kcoral_jupyter.link import rpc
from kcoral_jupyter.link.jupyter import Message
from kcoral_jupyter.link.transfer import Payload
from kcoral_jupyter.notebook import lifecycle
from kcoral_jupyter.notebook.session import Session

Reply = dict[str, Any]
"""The content of an `execute_reply`."""


def run(session: Session, request: Message, options: rpc.RunCell) -> Reply:
    """Run an `execute_request` on the worker. It never runs twice, even across a save."""
    if session.running:
        session.running.wait()
    lifecycle.connect(session)
    try:
        return run_steps(session, request, options)
    except SessionEnded:
        if not session.client.was_saved:
            raise
    return _outcome_after_save(session, request) or run(session, request, options)


def run_steps(session: Session, request: Message, options: rpc.RunCell) -> Reply:
    """Run a cell in a session that is open."""
    with session.turn():
        _send_changed_files(session)
        _send_request_and_inputs(session, request, options)
        cancellation = session.client.cancellation
        cancellation.set_timeout(options.timeout, time.monotonic())
        # Meanwhile, the cell's output is shown, and the worker asks for whatever it still lacks.
        message, write_set = session.finish_cell(is_late=False)
        if not write_set:
            session.catch_up()  # Downloads its files, and any results that were cut off.
    reply = message.content
    if write_set:
        session.background = BackgroundCell(
            session.client, session.frontend, session.files, options, write_set
        )
        session.background.start()
    _note_failures_seen(session, reply)
    _remember_set_up(session, reply)
    _warn_of_environment(session, reply)
    if cancellation.timed_out and reply["status"] == "error":
        session.warn(f"The cell was interrupted by its --timeout of {options.timeout:g} s.")
    return reply


def _send_changed_files(session: Session) -> None:
    if session.files:
        session.files.before_cell()


def _send_request_and_inputs(session: Session, request: Message, options: rpc.RunCell) -> None:
    variables = session.variables
    code = request.content["code"]
    message = replace(
        options,
        environment={},
        set_up=session.set_up,
        catalog=session.packages.new_catalog(),
        failures=session.failures.unseen,
    )
    metadata = rpc.CellMetadata(
        0,
        message.count,
        message.below_magic,
        raised_there=variables.has_variables,
        use=message.use,
        receipt=variables.receipt(),
    )

    def inputs() -> Iterator[Payload]:
        """The values, pickled while the request travels. They decide which secrets go too."""
        session.note_handed_over()
        deltas, strings = variables.for_cell(code, message.inputs)
        message.environment.update(
            session.environment.for_cell("\n".join([*message.set_up, code]), strings)
        )
        yield from deltas

    session.client.start_cell(request, metadata, message, inputs())


def _note_failures_seen(session: Session, reply: Reply) -> None:
    """The cell may have raised a background cell's error, or replaced that cell's names."""
    if INHERITED in reply:
        session.failures.take(reply.pop(INHERITED))
    session.failures.note_bound(set(reply.pop(BOUND, ())))


def _remember_set_up(session: Session, reply: Reply) -> None:
    if code := reply.pop(rpc.SET_UP, ""):
        session.set_up = [*(each for each in session.set_up if each != code), code]


def _warn_of_environment(session: Session, reply: Reply) -> None:
    hints = session.environment.explain(reply.get("evalue", ""))
    for text in dict.fromkeys([*session.environment.notices(), *hints]):
        session.warn(text)


def _outcome_after_save(session: Session, request: Message) -> Reply | None:
    """Rejoin a session that was saved during a cell. None if the cell had not begun."""
    resume = session.client.resume
    has_begun = resume.cell == request.id
    lifecycle.note_end(session)
    lifecycle.rejoin(session)
    if not (has_begun or resume.may_have_begun(request.id)):
        return None
    if not (error := resume.error_of(request.id)):
        return {"status": "ok"}
    if not session.variables.has_variables:
        session.frontend.show(Message.new("error", error))
    return {"status": "error", **error}
