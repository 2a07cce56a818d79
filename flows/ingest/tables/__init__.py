"""The table layer that every tabular reader uses: parsing, times and units."""
