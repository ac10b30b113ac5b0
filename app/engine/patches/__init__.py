"""Every change that Draftgate makes to vLLM, and every private name of vLLM that it relies on.

Each process's package declares its patches, and `registry` checks them. Neither imports vLLM.
"""
