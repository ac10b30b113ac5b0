"""Before the start: which drafter `--learn` begins with, and what its trainer needs.

This needs no vLLM. `check` calls `plan_learning`, which writes nothing, and `serve` also `begin`.
"""

import logging
import os
from dataclasses import dataclass, replace

import drafters
from drafters.checkpoint.checkpoint import Checkpoint, load_checkpoint
from drafters.checkpoint.source import Broken, Unreadable, open_source
from drafters.releases import installed_release

from ..config import Deployment
from ..config.deployment import NEW_HEADS
from ..config.export import with_drafter, without_drafter
from ..config.fit import plan_of
from ..config.flags import engine_options
from ..errors import UsageError
from ..measure.launch.fit import require_fit, with_method
from ..training.checkpoints import METHODS
from ..training.trainer.job import MTP_FAMILIES, Models
from ..utils.hardware import GIB
from ..utils.hub import local_folder
from ..utils.text import printable
from .folder import Index, LearningFolder
from .memory import MIN_BUFFER_TOKENS, Needs, needs_of, new_vocabulary
from .messages import Job
from .trainer_process import write_new_head

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LearningPlan:
    # With the checkpoint to resume from. If `lacks_head`, it cannot be served yet.
    deployment: Deployment
    folder: LearningFolder
    index: Index
    target: Checkpoint
    # None if this gateway only follows the folder.
    needs: Needs | None

    @property
    def lacks_head(self) -> bool:
        return self.index.method in NEW_HEADS and self.folder.serving(self.index) is None

    @property
    def checkable(self) -> Deployment:
        return without_drafter(self.deployment) if self.lacks_head else self.deployment

    def __str__(self) -> str:
        current = self.index.current
        start = f"It begins from {self.index.origin or 'the MTP layer'}."
        if self.lacks_head or (current and current.checkpoint is None):
            start = f"It begins with a new {self.index.method} head, which has had no training."
        elif current:
            start = f"It resumes from {self.folder.serving(self.index)}."
        if (needs := self.needs) is None:
            return f"{start} It trains nothing, and follows {self.folder.path}."
        return (
            f"{start} The trainer takes up to {self.deployment.server.learn_share:.0%} of the "
            f"time, about {needs.device_bytes / GIB:.1f} GiB of one device's memory, and "
            f"{needs.host_bytes / GIB:.1f} GiB of the host's, with a buffer of "
            f"{needs.buffer_tokens:,} tokens."
        )

    def models(self) -> Models:
        """This downloads the target, if the engine has not done so yet."""
        plan = plan_of(self.deployment, installed_release())
        engine = plan.engine
        hub = {"cache_dir": engine.get("download_dir"), "token": engine.get("hf_token")}
        return Models(
            method=self.index.method,
            target_name=plan.target,
            target=local_folder(plan.target, revision=engine.get("revision"), **hub),
            start_name=None,
            start_from=None,
            trust_remote_code=str(engine.get("trust_remote_code")).lower() == "true",
            vocabulary=new_vocabulary(self.target),
        )


def plan_learning(deployment: Deployment) -> LearningPlan | None:
    settings = deployment.server
    if settings.learn is None:
        return None
    folder = LearningFolder(settings.learn)
    deployment, given = _given_drafter(deployment)
    index = folder.read() or given
    names_drafter = deployment.drafter.method or deployment.drafter.model
    if names_drafter and (index.method, index.origin) != (given.method, given.origin):
        raise UsageError(
            printable(
                f"{folder.path} has learnt from {_describe(index)}, and the deployment names "
                f"{_describe(given)}. Give --learn a new folder, or leave the drafter out."
            )
        )
    deployment = with_drafter(deployment, method=index.method, model=folder.serving(index))
    target, drafter = _read_configs(deployment)
    if not settings.learn_share:
        return LearningPlan(deployment, folder, index, target, None)

    _refuse_untrainable(deployment, target)
    drafter = None if index.method == "mtp" else drafter
    needs = needs_of(index.method, target, drafter, settings.learn_buffer_bytes)
    if needs.buffer_tokens < MIN_BUFFER_TOKENS:
        raise UsageError(
            f"{deployment.origin('server', 'learn_buffer_bytes')}: that holds only "
            f"{needs.buffer_tokens:,} tokens of this model. "
            f"Give it at least {MIN_BUFFER_TOKENS * needs.bytes_per_token:,} bytes."
        )
    deployment = deployment.model_copy(update={"trainer_bytes": needs.device_bytes})
    return LearningPlan(deployment, folder, index, target, needs)


def begin(plan: LearningPlan) -> LearningPlan:
    """Write the folder's index and a new head, unless an earlier start or a replica has."""
    folder = plan.folder
    if folder.read() is None or plan.lacks_head:
        require_fit(plan.checkable, {})
        with folder.beginning():
            plan = replace(plan, index=folder.read() or plan.index)
            folder.write(plan.index)
            if plan.lacks_head:
                logger.info("Making a new %s head in %s.", plan.index.method, folder.path)
                job = Job(models=plan.models(), scratch=folder.new_scratch())
                write_new_head(job)
                folder.add(plan.index, folder.take(plan.index, job.scratch), None, steps=0)
    # The plan is made again, for the checkpoint that the folder has now.
    begun = plan_learning(with_drafter(plan.deployment, method=None, model=None))
    assert begun is not None
    logger.info("Learning in %s. %s", printable(str(folder.path)), printable(str(begun)))
    return begun


def _given_drafter(deployment: Deployment) -> tuple[Deployment, Index]:
    """The index that a new folder would get. With no drafter, that is for a new EAGLE-3 head."""
    where, drafter = deployment.origin("server", "learn"), deployment.drafter
    if "subfolder" in drafter.options:
        raise UsageError(
            f"{where}: a drafter that learns needs a folder of its own. Name its path."
        )
    method = drafters.find(drafter.method).name if drafter.method else None
    if method is None:
        named = with_method(deployment, {})
        if named.drafter.method != "none":
            # As in vLLM, a checkpoint that is no known kind of head is a draft model.
            deployment, method = named, named.drafter.method or "draft-model"
    if (method := method or NEW_HEADS[0]) not in METHODS:
        raise UsageError(
            printable(
                f"{where}: the method {method} cannot learn. Use one of {', '.join(METHODS)}, "
                "or leave the drafter out for a new head."
            )
        )
    origin = deployment.drafter.model
    origin = os.path.abspath(origin) if origin and os.path.isdir(origin) else origin
    return deployment, Index(target=deployment.model or "", method=method, origin=origin)


def _describe(index: Index) -> str:
    own = "the target's MTP layer" if index.method == "mtp" else f"a new {index.method} head"
    return f"{index.origin} ({index.method})" if index.origin else own


def _read_configs(deployment: Deployment) -> tuple[Checkpoint, Checkpoint | None]:
    plan = plan_of(deployment, installed_release())

    def read(name: str, revision: str | None) -> Checkpoint:
        return load_checkpoint(open_source(name, revision, plan.engine.get("hf_token")))

    try:
        target = read(plan.target, plan.engine.get("revision"))
        return target, read(plan.drafter, plan.options.get("revision")) if plan.drafter else None
    except (Broken, Unreadable) as error:
        raise UsageError(printable(f"--learn must read the checkpoints. {error}")) from error


def _refuse_untrainable(deployment: Deployment, target: Checkpoint) -> None:
    engine, options = engine_options(deployment, installed_release()), deployment.drafter.options
    causes = {
        # With these two, the host does not know which rows of a step belong to which request.
        "adaptive verification is on": options.get("enable_adaptive_verification"),
        "prefill context parallelism is on": str(engine.get("prefill_context_parallel_size", 1))
        != "1",
        "the drafter has another vocabulary": options.get("use_heterogeneous_vocab"),
        "only the MTP layers of Qwen3-Next and Qwen3.5 can be trained": (
            deployment.drafter.method == "mtp" and target.get("model_type") not in MTP_FAMILIES
        ),
    }
    if cause := next((cause for cause, holds in causes.items() if holds), None):
        raise UsageError(
            f"{deployment.origin('server', 'learn')}: the drafter cannot learn, because {cause}. "
            "Change that, or serve without --learn."
        )
