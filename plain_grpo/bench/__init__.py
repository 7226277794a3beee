"""The workloads and the peers of bench.py."""
