"""gradvalve beside PyTorch, JAX and autograd: `python -m benchmarks --help`.

`problems` holds the data of each workload and `contenders` each library's way to compute it. A
`race` times several of them, each in a `worker` process. Each of the `sections` runs races and
turns their figures into tables and targets.
"""
