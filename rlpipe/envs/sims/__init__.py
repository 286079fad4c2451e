"""One module for each simulator that needs code of its own. `envs.make` finds them.

A module has `IDS`, the prefixes of its environments' ids, and `make(id, **options)`, which takes the arguments of
`gymnasium.make`. All are imported together, so each imports its simulator only inside functions.
"""
