"""Start, warm up, watch and end the engine's processes, from the API process."""
