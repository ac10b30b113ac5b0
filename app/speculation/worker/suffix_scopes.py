"""vLLM's `suffix` drafts from everyone's answers, so a team could find out another's by its speed.

With this, a request drafts only from the answers of its own scope. This is for the V2 runner.
"""

import functools
from typing import Any

from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.suffix import speculator as suffix

from .. import messages as wire
from .suffix_corpus import ScopedCorpus, corpus_draft


def apply() -> None:
    build, add = suffix.SuffixSpeculator.__init__, GPUModelRunner.add_requests
    corpus: ScopedCorpus | None = None  # A worker's process has one speculator at most.

    @functools.wraps(build)  # vLLM reads the signature to choose the arguments.
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal corpus
        build(self, *args, **kwargs)
        if self.has_corpus:
            corpus = ScopedCorpus(self)
            self.on_requests_finished = corpus.on_requests_finished

    def add_requests(self: Any, scheduler_output: Any) -> None:
        add(self, scheduler_output)
        if corpus is not None:
            for new in scheduler_output.scheduled_new_reqs:
                corpus.add_request(new.req_id, wire.suffix_scope(new.sampling_params))

    suffix.SuffixSpeculator.__init__, GPUModelRunner.add_requests = init, add_requests
    suffix._corpus_draft = corpus_draft
