"""Whether a drafter fits its target, from their files alone. `check.check` runs every rule."""
