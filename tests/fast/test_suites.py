"""The table of slow tests in tests/suites.py names only what exists."""

import json
import re
import subprocess
import sys

import pytest

from tests.suites import SLOW
from tests.support import ENVIRON, ROOT

ENTRIES = [entry for suite in SLOW.values() for entry in (*suite.tests, *suite.but)]
COLLECT = """
import json, sys, pytest
from tests.suites import entries_for

class Report:
    def pytest_collection_finish(self, session):
        tests = [
            [[mark.kwargs["suite"] for mark in item.iter_markers("slow")], list(entries_for(item))]
            for item in session.items
        ]
        with open(sys.argv[1], "w") as file:
            json.dump(tests, file)

sys.exit(pytest.main(["--collect-only", "-qq", "-pno:cacheprovider", *sys.argv[2:]], [Report()]))
"""


def file_of(entry):
    module = re.match(r"[\w/]+", entry)[0]
    return ROOT / f"tests/{module}.py"


def is_a_module(entry):
    return file_of(entry) == ROOT / f"tests/{entry}.py"


@pytest.fixture(scope="module")
def marks(tmp_path_factory):
    """For each entry, the slow suites of every test that it names.

    Importing vLLM is slow, so only the modules that the table divides are collected.
    """
    report = tmp_path_factory.mktemp("suites") / "tests.json"
    files = {file_of(entry) for entry in ENTRIES if not is_a_module(entry)}
    command = [sys.executable, "-c", COLLECT, report, *sorted(files)]
    done = subprocess.run(command, cwd=ROOT, env=ENVIRON, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    tests = json.loads(report.read_text())
    return {entry: [suites for suites, names in tests if entry in names] for entry in ENTRIES}


@pytest.mark.parametrize("name", SLOW)
def test_each_entry_names_tests_and_they_are_marked_as_it_says(marks, name):
    suite = SLOW[name]
    for entry in suite.tests:
        assert file_of(entry).is_file(), entry
        assert is_a_module(entry) or [name] in marks[entry], entry
    for entry in suite.but:
        assert marks[entry], entry
        assert not any(marks[entry]), entry
        assert any([name] in marks[one] for one in suite.tests if file_of(one) == file_of(entry))


def test_no_entry_is_given_twice():
    assert len(ENTRIES) == len(set(ENTRIES))


def test_each_suites_source_folders_exist():
    folders = {folder for suite in SLOW.values() for folder in suite.sources}
    assert [folder for folder in folders if not (ROOT / folder).is_dir()] == []
