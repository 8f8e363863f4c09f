"""What a job computes: a graph of operations on whole images, built from steps and expressions."""
