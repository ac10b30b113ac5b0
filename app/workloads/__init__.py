"""The requests that `bench`, `tune`, `verify` and `train` send, from a user's file or a data set.

A workload passes through four stages, one record at a time, so that only the sample is held:

1. File. `hub` turns a name into a path, and downloads a public data set.
2. Rows. `files` and `json_file` give each record as plain values, with its place in the file.
3. Requests. `requests` turns a record into `Prompt`s. `logs` finds the request inside a log or a
   trace, `conversations` finds what it asks, `messages` and `parts` convert that to chat, and
   `settings` and `times` read the rest. `faults` checks that no text was lost on the way.
4. Sample. `reading` runs the stages above, counts the bad records, and keeps those of a
   `selection`. `sample` draws from it, in `proportion` to the keys and the kinds of request.
"""

from .hub import built_in, names
from .prompt import Conversation, Prompt
from .reading import Reading, load_workload, open_workload, read_workload
from .sample import Workload, sample_workload

__all__ = [
    "Conversation",
    "Prompt",
    "Reading",
    "Workload",
    "built_in",
    "load_workload",
    "names",
    "open_workload",
    "read_workload",
    "sample_workload",
]
