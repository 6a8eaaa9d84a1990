"""Host-side preparation of prompts with images and video."""
