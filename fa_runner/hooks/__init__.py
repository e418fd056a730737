"""What puts a rule to work on a model, with one family for each family of rules."""
