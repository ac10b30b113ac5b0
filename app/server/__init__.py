"""The FastAPI app and its server."""
