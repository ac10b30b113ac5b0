"""What an operator might pass to --middleware and --worker-extension-cls."""

import draftgate
from draftgate.engine.frontend import stats
from starlette.responses import JSONResponse

STEP_COUNTS = stats.step_counts


class Extension:
    def greet(self):
        return "hello from the worker"


class Middleware:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        answer = self.app
        match scope.get("path"):
            case "/own/greet":
                answer = JSONResponse(
                    await scope["app"].state.engine_client.collective_rpc("greet")
                )
            case "/own/routes":
                routes = scope["app"].routes
                answer = JSONResponse([(way, one.path) for one in routes for way in one.methods])
            case "/own/package":
                answer = JSONResponse(draftgate.__file__)
            case "/own/break-statistics":
                stats.step_counts = lambda *_: 1 / 0
            case "/own/mend-statistics":
                stats.step_counts = STEP_COUNTS
        await answer(scope, receive, send)
