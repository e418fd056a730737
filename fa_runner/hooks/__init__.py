"""The hooks that put a rule to work on a model. docs/development.md follows a signal through."""
