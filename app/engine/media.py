"""No request makes the server fetch a URL, unless the operator names its host."""

import argparse
import os

# To vLLM an empty list means any host. No host has this name, and vLLM's refusal shows it.
_NO_HOST = "none: send a data: URL, or start the gateway with --allowed-media-domains"
ANY_HOST = "*"


def restrict_media(args: argparse.Namespace) -> None:
    if ANY_HOST in (args.allowed_media_domains or ()):
        args.allowed_media_domains = None
        return
    args.allowed_media_domains = args.allowed_media_domains or [_NO_HOST]
    # vLLM checks only the first URL, so a redirect could lead anywhere.
    os.environ.setdefault("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0")
