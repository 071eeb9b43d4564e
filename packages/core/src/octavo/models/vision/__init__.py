"""Images, from files to the features that stand in for tokens. Imported only for a model that takes them."""
