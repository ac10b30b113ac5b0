"""What the scheduler and the workers add to the messages that vLLM sends between them.

Each is a subclass of vLLM's message with one more field. vLLM pickles these messages, so the field
arrives with its type.
"""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple, TypeVar

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

T = TypeVar("T")


class DraftOrder(NamedTuple):
    """What the worker is to draft in one step."""

    num_tokens: int
    # Further instructions for the lookup or the drafter, which `with_command` sends.
    command: object = None


@dataclass
class CommandingOutput(SchedulerOutput):
    command: object = None


@dataclass
class ReportingOutput(ModelRunnerOutput):
    report: object = None


def with_command(step: SchedulerOutput, command: object) -> SchedulerOutput:
    return step if command is None else CommandingOutput(**_fields(step), command=command)


def command_of(step: SchedulerOutput, kind: type[T]) -> T | None:
    command = step.command if isinstance(step, CommandingOutput) else None
    return command if isinstance(command, kind) else None


def with_report(output: ModelRunnerOutput, report: object) -> ModelRunnerOutput:
    return output if report is None else ReportingOutput(**_fields(output), report=report)


def report_of(output: ModelRunnerOutput, kind: type[T]) -> T | None:
    report = output.report if isinstance(output, ReportingOutput) else None
    return report if isinstance(report, kind) else None


def _fields(message: SchedulerOutput | ModelRunnerOutput) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in fields(message)}
