"""What `ray-wds tune` runs: a search space, its checks, the sweep, and how it is watched."""
