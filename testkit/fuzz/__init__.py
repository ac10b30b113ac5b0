"""Generated requests, and a judge of their answers."""
