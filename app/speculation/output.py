"""Attach a report to a step's output. The engine core imports this module to unpickle one."""

from dataclasses import fields

from vllm.v1.outputs import ModelRunnerOutput

from . import messages as wire
from .lookup.report import LookupReport


class ReportingOutput(ModelRunnerOutput):  # type: ignore[misc]
    """From vLLM 0.35 the base class has slots, and so takes no attribute of ours."""


def with_report(output: ModelRunnerOutput, report: LookupReport) -> ModelRunnerOutput:
    if not hasattr(output, "__dict__"):
        output = ReportingOutput(**{f.name: getattr(output, f.name) for f in fields(output)})
    setattr(output, wire.REPORT, report)
    return output
