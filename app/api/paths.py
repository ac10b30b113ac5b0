"""A request's path as the router sees it."""

from starlette.types import Scope


def route_path(scope: Scope) -> str:
    """A proxy may or may not have taken `--root-path` off."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path[len(root) :] if path.startswith(f"{root}/") else path
