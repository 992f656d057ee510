"""How people see things: safe text, token HTML, charts and progress."""
