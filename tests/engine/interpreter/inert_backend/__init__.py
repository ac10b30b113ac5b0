"""A Triton backend that compiles nothing.

vLLM takes its V2 runner on a CPU only if Triton lists a CPU backend. With this one listed and
TRITON_INTERPRET=1, the runner's real kernels run in Triton's interpreter. It is for tests only.
"""


def inert(base, **methods):
    """Triton wants one concrete subclass in each of a backend's two modules."""
    unused = dict.fromkeys(base.__abstractmethods__)
    return type(base)("Inert", (base,), unused | methods)
