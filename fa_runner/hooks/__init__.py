"""What puts a rule to work on a model, with one path for each family of rules."""
