"""From a graph and the feeds' shapes to a plan. `pipeline` lists the passes."""
