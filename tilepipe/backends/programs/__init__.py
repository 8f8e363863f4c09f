"""From a program's graph to kernels, in all that does not depend on the back end."""
