"""Where a result goes: what may be done with its path, where its tiles wait, and how it becomes whole."""
