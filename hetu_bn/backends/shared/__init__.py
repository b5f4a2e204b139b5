"""Rules and helpers that several back ends use."""
