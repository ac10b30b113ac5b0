"""What a finished tuning run writes and prints."""
