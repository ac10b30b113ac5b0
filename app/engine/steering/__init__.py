"""Moves K while the engine runs, as `app.control` or the operator says."""
