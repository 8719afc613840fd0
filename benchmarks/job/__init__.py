"""Whole finetuning jobs through TRL's `SFTTrainer`, beside the peers."""
