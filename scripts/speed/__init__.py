"""What `scripts/bench` and `scripts/scale` measure with. They also use the harness of the kernel tests."""
