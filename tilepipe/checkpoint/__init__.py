"""What an output says of itself, finished or not: its record, manifest and journal, and their versions."""
