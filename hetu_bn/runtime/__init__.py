"""Running plans: the variable store, the bound program and the Executor."""
