"""`[workflows]`: workflow scheduling under a power cap."""
