"""For tools that look for this file; pyproject.toml holds the settings."""

from setuptools import setup

setup()
