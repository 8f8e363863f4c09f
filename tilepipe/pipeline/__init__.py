"""Pipeline files, and the running of one over many inputs."""
