"""Sampled drafts: the drafter draws with the same noise as the target. See docs/speculation.md.

vLLM draws a token by adding Gumbel noise to the logits and taking the highest. With a seed, that
noise is known beforehand, so the drafter can add it too, and then mostly picks the same token. A
draft is accepted as far as it equals the target's own draws. The answer therefore never depends on
the draft, and the lookup may replace any of it. This is Gumbel coupling (arXiv 2408.07978).

In the API process, `requests` gives each sampled request a seed. In the worker, `speculator` draws
the drafts after `truncation` has applied top-k and top-p, and `worker.sampler` verifies them.
`candidates` draws those of DFlash2.
"""

# The drafter draws at this share of the request's temperature. Its logits are flatter than the
# target's, because they also hold its own doubt, so the full noise would overrule them too often.
# For a draft model and an EAGLE-3 head of SmolLM2, shares from 0.7 to 0.9 were within 2% of this.
TEMPERATURE_SHARE = 0.8
