"""Which instance gets a hop. Outside `intent`, pure rules: they are passed a monotonic `now`."""
