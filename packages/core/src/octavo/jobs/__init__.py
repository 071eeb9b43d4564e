"""Files of requests: reading them, ordering the work, and results that outlast a kill."""
