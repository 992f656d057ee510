"""Running and editing a model, and what is measured that way."""
