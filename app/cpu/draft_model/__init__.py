"""A Llama draft model's short passes on a CPU, in compiled loops."""
