"""What users see. Each result becomes a `Document` once, and the terminal and the page render that."""
