"""Compare what `check` and the engine know of one deployment, and what each then decides.

`python -m tests.engine.same_facts IN OUT` does so as on an MI300X, which changes vLLM's platform.
"""

import contextlib
import json
import os
import sys
from dataclasses import asdict, replace
from pathlib import Path
from unittest import mock


def both_views(words):
    from app.cli.preflight import preflight
    from app.config import load_deployment
    from app.config.fit import check_here
    from app.engine.engine import Engine
    from app.speculation.config import plan

    deployment = load_deployment(words, {})
    report = check_here(deployment)
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(plan, "decide", wraps=plan.decide) as decide,
        contextlib.closing(Engine(preflight(deployment, report), listens=False)),
    ):
        setup = decide.call_args.args[0]
    return [_view(report.setup, report.features), _view(setup, plan.decide(setup))]


def _view(setup, features):
    # vLLM fills in these two with defaults that `check` cannot know.
    engine = replace(setup.engine, options={}, token_budget=None)
    facts = {"method": setup.method.name, "start_k": setup.start_k}
    return facts | asdict(setup.models) | asdict(engine) | asdict(features)


if __name__ == "__main__":
    from tests.engine.mi300x import pretend

    pretend()
    cases, results = map(Path, sys.argv[1:])
    results.write_text(json.dumps([both_views(words) for words in json.loads(cases.read_text())]))
