"""Each API as a translation: its body into protocol requests, and their events into its own form."""
