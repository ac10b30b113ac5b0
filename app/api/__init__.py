"""The FastAPI app and its server. Every middleware is pure ASGI, so a disconnect is seen."""
