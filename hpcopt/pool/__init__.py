"""The protocol by which independent jobs train one model through a folder; see docs/pools.md."""
