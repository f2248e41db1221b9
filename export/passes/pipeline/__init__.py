"""A network's graph in; one that takes pictures, or gives detections or a mask, out."""
