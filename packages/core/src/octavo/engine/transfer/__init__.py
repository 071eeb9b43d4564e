"""KV that comes from or goes to somewhere else: a tier, or another engine. It all happens between steps."""
