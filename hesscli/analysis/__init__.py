"""What the derivatives mean. Each analysis returns a frozen record and prints nothing."""
