"""Models that give a vector for each input: embeddings, classes and scores."""
