"""Off-policy evaluation: estimate the returns of policies from logs alone."""
