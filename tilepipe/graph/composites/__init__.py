"""The built-in filters that are made of other operations, a file for each family."""
