"""What a checkpoint's files say about it. No weight is loaded, and none of its code is run."""
