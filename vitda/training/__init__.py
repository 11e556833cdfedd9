"""The training loop and its parts. They know a head's interface, never its method."""
