"""Plain data shared by every tier: errors, settings, prompts, requests and batches."""
