"""What train_lora_gpt2.py reads and writes."""
