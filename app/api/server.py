"""Run the gateway on uvicorn, from loading the model to the last request."""

import contextlib
import signal
import socket
from collections.abc import Iterator
from types import FrameType

import uvicorn
import uvloop
from fastapi import FastAPI

from app.api.app import create_app
from app.api.banner import banner
from app.config import Deployment
from app.engine.engine import Engine
from app.errors import DraftgateError, UsageError
from app.metrics import Metrics


class _Server(uvicorn.Server):
    def __init__(self, app: FastAPI, engine: Engine) -> None:
        super().__init__(uvicorn.Config(app, **engine.server_options()))
        self.app = app
        self.engine = engine

    async def run_with_engine(self) -> None:
        async with self.engine.serving(self.app, self):
            await self.serve([self.engine.socket])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        text = banner(
            self.engine.socket,
            tls=self.config.is_ssl,
            keyed=bool(self.engine.api_keys),
            model=self.engine.model,
            drafter=str(self.engine.drafter),
        )
        print(text, flush=True)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # Not through uvicorn, which would raise the signal again and so skip the engine's end.
        self.force_exit = self.app.state.stopping and sig == signal.SIGINT
        self.should_exit = self.app.state.stopping = True


def serve(deployment: Deployment) -> None:
    with _interruptible(), contextlib.closing(Engine(deployment)) as engine:
        drafter = engine.drafter
        window = deployment.server.metrics_window
        metrics = Metrics(engine.model, drafter.method, drafter.tokens, window)
        app = create_app(engine, metrics)
        server = _Server(app, engine)
        try:
            server.config.load()
        except (OSError, AssertionError) as error:
            raise UsageError(
                f"The TLS files cannot be loaded: {error or 'no certificate'}. "
                "Check --ssl-certfile, --ssl-keyfile and --ssl-ca-certs."
            ) from error
        engine.load(metrics.speculation)
        uvloop.run(server.run_with_engine())
        if not app.state.stopping:
            raise DraftgateError("The engine died. vLLM's log above has the cause.")


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Until uvicorn takes the signals over, SIGTERM acts like Ctrl-C, so that clean-up runs."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
