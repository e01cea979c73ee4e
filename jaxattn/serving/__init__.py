"""The loop that serves requests on a paged cache."""
