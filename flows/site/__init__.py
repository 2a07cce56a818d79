"""The site as a whole: its file, timeline, power allocation, verdict, exports and report."""
