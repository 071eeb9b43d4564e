"""Images in the engine: encoded beside the step loop, and put in the place of their tokens."""
