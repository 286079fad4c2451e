"""Find what is wrong with a data set. `survey.audit` reads it once, and each other module looks for its own faults."""
