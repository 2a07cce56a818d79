"""Units, the conversion of pandas and NumPy times, short reprs, and heap trimming. Every other package imports it."""
