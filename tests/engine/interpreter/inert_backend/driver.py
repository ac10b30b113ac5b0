from triton.backends.driver import DriverBase

from . import inert

Driver = inert(DriverBase, is_active=staticmethod(lambda: False))
