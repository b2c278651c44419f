"""What this host offers: cores and memory."""
