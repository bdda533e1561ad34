"""What is timed. Each stage has `PEERS` and `case(workload, settings, training)`."""
