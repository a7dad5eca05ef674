"""What train_flamingo.py reads and writes."""
