"""The engine of a model that gives a vector for each input, and generates nothing."""
