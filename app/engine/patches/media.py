"""No request makes the server fetch a URL, unless the operator names its host."""

import argparse
import os
from typing import Any

from vllm.exceptions import VLLMError, VLLMValidationError
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, MediaConnector

# To vLLM an empty list means any host. No host has this name, and vLLM's refusal shows it.
_NO_HOST = "none: send a data: URL, or start the gateway with --allowed-media-domains"
ANY_HOST = "*"


class _Connector(MediaConnector):  # type: ignore[misc]
    """vLLM answers 500 for a file that it may not read, or a host that does not answer."""

    async def load_from_url_async(self, url: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return await super().load_from_url_async(url, *args, **kwargs)
        except (ValueError, VLLMError):
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, RuntimeError) else f"{type(error).__name__}."
            message = f"An image, sound or video cannot be loaded: {cause} Send it as a data: URL."
            raise VLLMValidationError(message) from error


def restrict_media(args: argparse.Namespace) -> None:
    MEDIA_CONNECTOR_REGISTRY.register("http")(_Connector)
    if ANY_HOST in (args.allowed_media_domains or ()):
        args.allowed_media_domains = None
        return
    args.allowed_media_domains = args.allowed_media_domains or [_NO_HOST]
    # vLLM checks only the first URL, so a redirect could lead anywhere.
    os.environ.setdefault("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0")
