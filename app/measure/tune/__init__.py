"""Which drafter, at which K? `tuner` has the order of the work, and `results` all of its state."""
