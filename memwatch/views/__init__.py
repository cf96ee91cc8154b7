"""Ways to show a recording."""
