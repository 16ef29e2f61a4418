"""One function for each command: orchestration and timing."""
