"""What is timed: each job, for ooc and for its peers."""
