"""Whole finetuning jobs in TRL and Lightning, beside the peers."""
