"""All that is known about each kind of layer, and how to find them in a model."""
