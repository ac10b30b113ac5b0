from triton.backends.compiler import BaseBackend

from . import inert

Backend = inert(BaseBackend, supports_target=staticmethod(lambda target: False))
