"""What train_flamingo.py --arch grounded reads and writes."""
