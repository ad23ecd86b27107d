"""Looking into the past: what happened, what changed, and when something first held."""
