"""`make test-deploy`: what can be shown of a deployment with no Docker engine and no GPU."""
