"""`[calibration]`: a power model fitted to the site's own meter, with its error."""
