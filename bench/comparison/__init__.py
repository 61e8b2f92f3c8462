"""What bench/compare runs."""
