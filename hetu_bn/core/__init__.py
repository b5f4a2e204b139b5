"""What every other folder builds on: types, shapes, errors, placement, devices and files."""
