"""What experiments give back: intervals, the workspace, notes, exports and commands."""
