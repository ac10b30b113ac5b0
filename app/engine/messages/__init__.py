"""What the API process, the engine core and the workers send each other."""
