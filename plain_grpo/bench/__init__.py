"""The workloads and peers of bench.py, the GPU check, and the estimate for --sampler_ranks."""
