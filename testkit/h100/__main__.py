"""Run a command of Draftgate on the mock, as in `python -m testkit.h100 gpu-test --offline`."""

import os
import sys

from testkit.h100.install import install

if __name__ == "__main__":
    mock = install()
    os.execve(mock.python, [str(mock.python), "-P", "-m", "draftgate", *sys.argv[1:]], mock.environ)
