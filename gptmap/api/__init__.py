"""The functions behind the commands. Each opens a source, plans for a destination, and runs the plan."""
