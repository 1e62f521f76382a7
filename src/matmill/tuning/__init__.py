"""Records how long each candidate takes on a GPU, and fits the planner's rates to that."""
