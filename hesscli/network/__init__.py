"""What a network is: layer records, the graph of ops that they lower to, and the losses."""
