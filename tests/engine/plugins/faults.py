"""As `--worker-extension-cls faults.Extension`, makes a real engine misbehave on demand.

A file in the gateway's folder turns each fault on.
"""

import time
from pathlib import Path

from draftgate.cpu.patches import seeds
from draftgate.speculation.settings import SteeringSettings
from vllm.v1.sample import rejection_sampler
from vllm.v1.worker.gpu_worker import Worker

PACED_STEP_SECONDS = 0.08


class Extension:
    pass


def wait_while(name):
    while Path(name).exists():
        Path("waiting").touch()
        time.sleep(0.05)


def keep_pace(worker):
    """Steps start at a fixed interval, so a speedup does not depend on what else the CPU runs.

    A fixed delay would add to the step's own time, which varies several-fold beside other tests.
    """
    time.sleep(max(0, getattr(worker, "next_step", 0) - time.monotonic()))
    worker.next_step = time.monotonic() + PACED_STEP_SECONDS


def execute_model(self, scheduler_output, execute=Worker.execute_model):
    wait_while("pause")
    if Path("slow").exists():
        time.sleep(0.25)
    if Path("paced").exists() and scheduler_output.total_num_scheduled_tokens:
        keep_pace(self)
    if Path("fail-on-a-draft").exists() and scheduler_output.scheduled_spec_decode_tokens:
        raise RuntimeError("no kernel verifies a draft")
    if Path("fail-when-steered").exists() and SteeringSettings.of(self.vllm_config):
        raise RuntimeError("no kernel takes a changing K")
    return execute(self, scheduler_output)


def constrain(logits, *more, apply=rejection_sampler.apply_sampling_constraints):
    """Without it, a drafted position has no temperature, top-p or top-k."""
    return logits if Path("lose-sampling").exists() else apply(logits, *more)


def draw(self, row, logits, *limits, real=seeds._Draws._draw):
    """A sampled draft is compared with the likeliest token, and not with the target's draw."""
    token = real(self, row, logits, *limits)
    return int(logits.argmax()) if Path("lose-draws").exists() else token


seeds._Draws._draw = draw
Worker.execute_model = execute_model
rejection_sampler.apply_sampling_constraints = constrain
wait_while("pause-loading")
