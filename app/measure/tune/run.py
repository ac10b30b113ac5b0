"""A tuning run from its plan to its files."""

import asyncio
import logging
import shlex

from ...errors import DraftgateError
from ...workloads import Workload
from ..launch.launcher import Launcher, run_to_end
from .conclude import conclude
from .folder import DEPLOYMENT, REPORT, RESULTS, TABLE, OutputFolder
from .report.outputs import deployment_file, summary, table_file
from .report.page import PLAIN, Page, report_file
from .results import Results
from .tuner import Tuner

logger = logging.getLogger(__name__)

_RESUME = "Run the same command, without --overwrite, to resume."


def tune(
    planned: Results,
    folder: OutputFolder,
    launcher: Launcher,
    workload: Workload,
    budget: float | None,
) -> Results:
    """Run the plan, or what is left of it in the folder, up to the recommendation."""
    results = folder.resume(planned)
    if results.recommendation:
        return results
    if results.runs:
        logger.info("Resuming after %d runs.", len(results.runs))
    if not results.paired:
        logger.warning(
            "An earlier release measured them one K after another, and they cannot be compared "
            "with new runs. They stay in %s, and the candidates are measured again.",
            RESULTS,
        )
        results = _for_paired_runs(results, planned)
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


def _for_paired_runs(saved: Results, planned: Results) -> Results:
    """A candidate that has failed stays out."""
    out = {one.name: one for one in saved.candidates if one.status in ("failed", "rejected")}
    candidates = [out.get(one.name, one) for one in planned.candidates]
    kept = {"began": saved.began, "seconds": saved.seconds, "runs": saved.runs}
    return planned.model_copy(update=kept | {"candidates": candidates, "starts": saved.starts})


def write_outputs(results: Results, folder: OutputFolder, page: Page = PLAIN) -> list[str]:
    """Return the lines to print: the summary, and where the files are."""
    lines = [*summary(results), f"Report: {folder.path / REPORT}"]
    if deployment := deployment_file(results):
        folder.add(DEPLOYMENT, deployment)
        path = shlex.quote(str(folder.path / DEPLOYMENT))
        lines.append(f"Serve:  draftgate serve --config {path}")
    folder.add(TABLE, table_file(results))
    folder.add(REPORT, report_file(results, page))  # Last: it marks the run as finished.
    return lines
