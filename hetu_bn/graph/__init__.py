"""The graph: nodes, traversal and differentiation."""
