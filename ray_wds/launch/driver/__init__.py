"""What `ray-wds train` and `ray-wds tune` start: a cluster, a job or a sweep."""
