"""`draftgate bench`: measure a server at each concurrency or rate."""
