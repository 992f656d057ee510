"""Tasks: prompts with an answer to score, built in or read from a table."""
