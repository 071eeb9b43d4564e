"""Images in a chat: read, checked and given their tokens. Imported only for a model that takes them."""
