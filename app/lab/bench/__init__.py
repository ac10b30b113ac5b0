"""`draftgate bench`: measure a server at each concurrency."""
