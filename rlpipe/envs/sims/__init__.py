"""One module for each simulator that needs code of its own."""
