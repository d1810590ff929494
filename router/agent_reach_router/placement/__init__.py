"""Which instance gets a hop. Pure rules: `now` is passed in, on the monotonic clock."""
