"""Looking at an image or an output: `tilepipe info` and `tilepipe preview`."""
