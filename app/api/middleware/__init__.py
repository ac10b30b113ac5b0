"""Each is pure ASGI, so a client's disconnect is seen. `api.app` has their order."""
