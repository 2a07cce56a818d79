"""Hardware profiles, built-in jobs and the example site."""
