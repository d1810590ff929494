"""Other task queues on the echo job. Each module is a worker, and gives a `caller` to drive it."""
