"""The ways to define an op, and the few kinds of op that the planner and the runtime know."""
