"""All that steers and drafts inside vLLM. See docs/architecture.md.

In the API process, `config` decides what runs and builds vLLM's config for it, and `platform`
names our classes in that config's hooks. The `settings` travel in the config to every process.

In the engine core, `scheduler` asks `controller` for each step's K, which `policy` chooses.
In each worker, `worker` puts our subclasses of the speculator and the sampler in place.
`lookup` has a part in each of the three processes, and `messages` is what they send each other.
"""
