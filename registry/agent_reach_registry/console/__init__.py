"""The status pages.

Each is rendered whole on the server, where integers are exact and Jinja escapes every value. The
one script only fetches a page again and patches what differs, so all but that works without it.
"""
