"""Says what the planner chose and how it will run. Nothing here decides anything, or needs a GPU."""
