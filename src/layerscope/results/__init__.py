"""What experiments give back, and how it is stored and shown."""
