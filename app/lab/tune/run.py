"""A tuning run from its plan to its files."""

import asyncio
import logging
import shlex
from collections.abc import Sequence

from ...errors import DraftgateError
from ..launch.launcher import Launcher, run_to_end
from ..workloads import Prompt
from .conclude import conclude
from .folder import DEPLOYMENT, REPORT, TABLE, OutputFolder
from .report.outputs import deployment_file, summary, table_file
from .report.page import report_file
from .results import Results
from .tuner import Tuner

logger = logging.getLogger(__name__)

_RESUME = "Run the same command, without --overwrite, to resume."


def tune(
    planned: Results,
    folder: OutputFolder,
    launcher: Launcher,
    workload: Sequence[Prompt],
    budget: float | None,
) -> Results:
    """Run the plan, or what is left of it in the folder, up to the recommendation."""
    results = folder.resume(planned)
    if results.recommendation:
        return results
    if results.runs:
        logger.info("Resuming after %d runs.", len(results.runs))
    tuner = Tuner(results, folder, launcher, workload, budget)
    try:
        run_to_end(asyncio.wait_for(tuner.run(), budget))
    except TimeoutError as error:
        raise DraftgateError(f"The budget ran out before there was an answer. {_RESUME}") from error
    except KeyboardInterrupt:
        logger.info("%d runs are saved. %s", len(results.runs), _RESUME)
        raise
    conclude(results)
    folder.save(results)
    return results


def write_outputs(results: Results, folder: OutputFolder) -> list[str]:
    """Return the lines to print: the summary, and where the files are."""
    lines = [*summary(results), f"Report: {folder.path / REPORT}"]
    if deployment := deployment_file(results):
        folder.add(DEPLOYMENT, deployment)
        path = shlex.quote(str(folder.path / DEPLOYMENT))
        lines.append(f"Serve:  draftgate serve --config {path}")
    folder.add(TABLE, table_file(results))
    folder.add(REPORT, report_file(results))  # Last: it marks the run as finished.
    return lines
