"""A model in; the same model with SyncBN layers and marks for fusion out, and back."""
