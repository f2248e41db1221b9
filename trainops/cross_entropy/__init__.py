"""Only unpickling imports this: released files name their classes by the modules in here."""
