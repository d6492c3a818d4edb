"""What a refit needs of a user's module: the layers that it can fit, and their inputs."""
