"""Recordings of traffic: their format and their writer. See docs/recording.md."""
