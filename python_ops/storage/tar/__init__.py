"""Tar shards, for video, speech, LiDAR and Shar alike.

A shard's `members` come from its stored `index`, from DALI's `wds2idx` file, or from a `scan`.
`reading` gives a member's bytes, `matching` finds the member that a manifest means, and `lazy` lets
a loader start before it has looked into any shard.
"""
