"""Other implementations that the benchmark times ours against."""
