"""Where settings come from: a preset, a file, the environment and flags."""
