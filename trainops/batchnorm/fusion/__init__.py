"""A marked layer's `Call` in; a placeholder out, which takes up what follows before it runs."""
