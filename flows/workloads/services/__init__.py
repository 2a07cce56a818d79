"""`[services]`: request-driven services, on commodity hardware (`fleet`) or on that of the paper (`popcorns`)."""
