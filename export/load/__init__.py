"""What the user names in; a private copy of the model, its weights, and named inputs out."""
