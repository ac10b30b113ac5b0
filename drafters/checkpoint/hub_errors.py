"""What the Hugging Face hub means by each HTTP status."""

_STATUSES = {
    401: (
        "does not accept the token sent for",
        "Set HF_TOKEN to a valid one, or unset it and run `hf auth logout`.",
    ),
    403: ("denies access to", "Set HF_TOKEN to a token that may read it, and check any proxy."),
    404: ("does not have", "Check the name, and HF_ENDPOINT if that is set."),
    429: (
        "limits the rate of requests, and refused one for",
        "Wait a few minutes, or set HF_TOKEN for a higher limit.",
    ),
}
_FAULT = ("has a fault of its own, and did not send", "Try again later.")
_OTHER = ("refused the request for", "Check HF_ENDPOINT and any proxy.")


def hub_refusal(name: str, error: BaseException) -> str | None:
    """Explain an error that the hub's answer caused. Return None for any other error."""
    from huggingface_hub import errors

    status = getattr(getattr(error, "response", None), "status_code", None)
    if status is None or status < 400:
        # A download wraps most statuses in LocalEntryNotFoundError, as it does a network fault.
        return hub_refusal(name, error.__cause__) if error.__cause__ else None
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Accept its terms on Hugging Face, and set HF_TOKEN."
    if isinstance(error, errors.RepositoryNotFoundError):  # Often a 401, with no token at fault.
        return (
            f"There is no folder or Hugging Face repository called {name}. "
            "Check the name, and set HF_TOKEN if it is private."
        )
    cause, hint = _STATUSES.get(status, _FAULT if status >= 500 else _OTHER)
    return f"Hugging Face {cause} {name} (HTTP {status}). {hint}"
