"""The commands that measure a server. They reach it only over HTTP."""
