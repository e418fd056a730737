"""From a job's settings to its data, model, rule and optimizer."""
