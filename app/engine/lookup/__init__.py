"""Lookup drafts and Predicted Outputs inside vLLM. `app.control.lookup` has the rules."""
