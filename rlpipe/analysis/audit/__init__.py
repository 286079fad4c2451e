"""Find what is wrong with a data set. `scan.audit` reads it once, and runs the checks of the other modules."""
