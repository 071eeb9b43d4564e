"""Measuring speed and accuracy: `octavo bench`, `octavo demo` and `octavo eval`."""
