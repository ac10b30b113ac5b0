"""As `--worker-extension-cls quoting.Extension`, a request can end the engine by its own options.

The error quotes them, as that of a logits processor or a grammar's library may. It also has the
`pause` of faults.py, which does not load on every release.
"""

import time
from pathlib import Path

from vllm.v1.worker.gpu_worker import Worker


class Extension:
    pass


def execute_model(self, scheduler_output, execute=Worker.execute_model):
    while Path("pause").exists():
        time.sleep(0.05)
    self.new_params = [request.sampling_params for request in scheduler_output.scheduled_new_reqs]
    return execute(self, scheduler_output)


def sample_tokens(self, *args, sample=Worker.sample_tokens):
    """Here, because vLLM dumps a step that fails in sampling however it is scheduled."""
    for params in self.new_params:
        if "fatal" in (params.extra_args or {}):
            raise ValueError(f"no kernel takes {params.stop}")
    return sample(self, *args)


Worker.execute_model, Worker.sample_tokens = execute_model, sample_tokens
