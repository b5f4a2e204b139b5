"""Hetu's spellings of our ops, and errors for the names of Hetu's that we lack."""
