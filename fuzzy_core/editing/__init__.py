"""An expert's changes to a fitted model: its rules, through a readable file, and the names of its words."""
