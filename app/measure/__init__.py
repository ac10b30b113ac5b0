"""Measuring servers. Everything here reaches a server only over HTTP."""
