"""The time that Draftgate takes on the host in each step of the GPU's path."""
