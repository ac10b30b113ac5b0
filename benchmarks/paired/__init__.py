"""The gateway beside each setting of `vllm serve`, request by request."""
