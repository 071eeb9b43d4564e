"""One model on several ranks. The engine is the last stage's first rank, and tells the others what to run."""
