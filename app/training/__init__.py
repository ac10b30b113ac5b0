"""`draftgate train`: from a workload to examples, through the trainer, to a report."""
