"""The hooks of each family of rules, such as the layerwise or the direct ones."""
