"""Give each team its own store of responses. In vLLM, anyone with a response's id has the response.

A caller may choose that id. So another team's is not found, and choosing it replaces nothing.
"""

from collections import UserDict, defaultdict
from typing import Any

from ..frontend.teams import Team, current_team, within


class PerTeam(UserDict[str, Any]):
    """A dictionary that holds only the entries of the current request's team."""

    def __init__(self) -> None:
        self._teams: defaultdict[Team, dict[str, Any]] = defaultdict(dict)

    @property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        return self._teams[current_team()]


def divide_responses(handler: Any) -> None:
    for store in ("response_store", "msg_store", "event_store", "background_tasks"):
        setattr(handler, store, PerTeam())
    initialize = handler._initialize_tool_sessions

    async def initialize_tool_sessions(request: Any, *args: Any, **kwargs: Any) -> None:
        """The id also names the request's session, such as a container, on a `--tool-server`."""
        if (team := current_team()) is not None:
            request = request.model_copy(update={"request_id": within(team, request.request_id)})
        await initialize(request, *args, **kwargs)

    handler._initialize_tool_sessions = initialize_tool_sessions
