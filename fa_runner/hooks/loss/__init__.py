"""Finding out, in the backward pass, which loss the user's loop has computed."""
