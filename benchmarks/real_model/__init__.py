"""Text-only searches on a real model, beside the gepa package."""
