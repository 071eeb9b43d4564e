"""Token ids in, token ids out: the scheduler, the runner and the loop around them."""
