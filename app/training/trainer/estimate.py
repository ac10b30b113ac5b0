"""What a job will need. The drafter is built for it, so a wrong checkpoint shows now too."""

import torch

from ...utils import hardware
from .job import Estimate, Job
from .methods import TRAINEES
from .ranks import Ranks
from .target import STORED, target_bytes, text_config

# torch and transformers themselves, or a GPU's context and kernels.
_RUNTIME_BYTES = hardware.GIB


def batch_tokens(ranks: Ranks) -> int:
    """A CPU is no faster with large batches, and gets more steps from small ones."""
    return 4096 if ranks.on_gpu else 512


def estimate(job: Job, ranks: Ranks) -> Estimate:
    gpus = torch.cuda.device_count()
    free = [torch.cuda.mem_get_info(gpu)[0] for gpu in range(gpus)] or [hardware.available_memory()]
    trainee = TRAINEES[job.options.method](job, None)
    trained = sum(one.numel() for one in trainee.trained().values())
    weights = 4 * sum(one.numel() for one in trainee.model.parameters())
    step = trainee.activation_bytes(max(batch_tokens(ranks), job.longest))
    target = token_bytes = 0
    if trainee.target_layers is not None:
        target = target_bytes(job, ranks.device)
        width = (len(trainee.target_layers) + 1) * text_config(job).hidden_size
        token_bytes = width * STORED.itemsize
    return Estimate(
        device=torch.cuda.get_device_name() if gpus else "CPU",
        gpus=gpus,
        free_bytes=min(free),
        trained_parameters=trained,
        target_bytes=target,
        # A gradient and AdamW's two moments for each.
        training_bytes=_RUNTIME_BYTES + weights + 12 * trained + step,
        # The weights, their moments and the best weights, all twice while they are replaced.
        state_bytes=32 * trained + weights,
        hidden_state_bytes=token_bytes * job.tokens,
    )
