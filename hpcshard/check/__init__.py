"""`hpcshard check`: launches a script a few times, and compares the bits."""
