"""Check and start a deployment as a child process."""
