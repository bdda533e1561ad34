"""What `graphormer-fast bench` and the suites in bench/ measure, and how. Internal."""
