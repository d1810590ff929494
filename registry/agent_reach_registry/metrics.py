"""What a registry counts."""

from agent_reach_hosting.metrics import Metrics, Series

ALL = Metrics()

instance_events = Series(ALL.counter("instance_events", "Instances that came or went", ["event"]))
heartbeats = ALL.counter("heartbeats", "Heartbeats heard")
instances = Series(ALL.gauge("instances", "Instances in the catalog", ["state"]))
peer_silence = Series(ALL.gauge("peer_silence_seconds", "Since each peer last answered", ["peer"]))
