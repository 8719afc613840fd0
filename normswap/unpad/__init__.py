"""Running blocks on their real tokens. docs/unpad.md states the contract."""
