"""The router: carries tasks from hop to hop. All that must last is in the journal."""
