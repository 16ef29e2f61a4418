"""The ops of the graph. `base` states the rules that each one supplies."""
