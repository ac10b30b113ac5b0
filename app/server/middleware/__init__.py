"""Pure ASGI middleware, so that handlers see a client disconnect. `api.app` sets the order."""
