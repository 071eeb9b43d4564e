"""Settings, and the search for plugins."""
