"""What the recipes share. Copy this folder along with a recipe."""
