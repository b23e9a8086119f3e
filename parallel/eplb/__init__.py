"""Expert-parallel load balancing: planning a `Placement` from the experts' loads, in NumPy.

The planner works on *tables*. A table is a placement's `slot_experts` in the shape
`[num_ranks, slots_per_rank]`, with -1 in an empty slot. Each node is planned by itself, on a table
that has only that node's live ranks and numbers only that node's experts.

- `planner.py`: `plan_placement`, which checks its arguments and calls the steps below.
- `node_groups.py`: choosing the node of each group of experts.
- `packing.py`: a first table for one node.
- `local_search.py`: improving a table by small changes.
- `reuse.py`: bringing a table closer to the previous one, so that fewer weights move.
"""
