"""What waiting for a run returns, over the API and in the run's webhook."""

import logging
from typing import Any

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.errors import Refused
from consistency.base.values.codec import salvaging
from consistency.base.values.errors import UnreadableValue
from consistency.records.runs.models import Stop
from consistency.records.runs.rows import RunRow
from consistency.state.thread_state import output_of
from portal import reading
from portal.protocol.sent_questions import SentQuestions

logger = logging.getLogger(__name__)
NO_OUTCOME: dict[str, Any] = {"failure": None, "interrupts": []}


def status_of(run: RunRow) -> str:
    return "rollback" if run.stop == Stop.ROLLBACK else str(run.status)


async def result_to_send(run: RunRow, thread_id: str) -> Any:
    """The run's result. The questions in it are recorded as sent to the client."""
    result, is_paused = await result_of(run, thread_id)
    if is_paused:
        asked = result.get("__interrupt__", ()) if isinstance(result, dict) else ()
        sent = SentQuestions(run, reading.spec_of(run))
        await sent.note((each["id"] for each in asked), gates=True)
    return result


async def result_of(run: RunRow, thread_id: str) -> tuple[Any, bool]:
    """The run's result, and whether the graph has more to do."""
    try:
        with salvaging():
            outcome = payloads.load(run.outcome) if run.outcome else NO_OUTCOME
        if failure := outcome["failure"]:
            return error_result(failure["error"], failure["message"]), False
        async with reading.state_after(run, thread_id) as state:
            snapshot = await postgres.until_it_answers(state.current)
            result = output_of(state.graph, snapshot.values, outcome["interrupts"])
            return result, bool(snapshot.tasks or outcome["interrupts"])
    except (Refused, UnreadableValue) as error:
        return error_result(type(error).__name__, str(error)), False
    except Exception:
        # The status line has been sent, so the body is the only place left to say so.
        logger.exception("Could not read the result of run %s.", run.run_id)
        message = "The run has ended, but its result could not be read. The log has the cause."
        return error_result("ServerError", message), False


def error_result(name: str, message: str) -> dict[str, Any]:
    return {"__error__": {"error": name, "message": message}}
