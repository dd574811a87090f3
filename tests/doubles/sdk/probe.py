"""What the doubles have seen, and the failures that a test asks of them."""

events = []  # such as "compile" and "run"
seen = {}  # values that a script was given, by name
sessions = []
trouble = {}  # from a run's number, counted from 1, to what happens in the middle of it
