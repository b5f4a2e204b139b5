"""The layers of a network other than its norms, and its losses."""
