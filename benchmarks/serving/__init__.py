"""The gateway beside `vllm serve` with the same settings: throughput, latency and memory."""
