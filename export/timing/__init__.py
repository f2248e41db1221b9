"""An artifact and inputs in; the time of each part of a call, and of each layer, out."""
