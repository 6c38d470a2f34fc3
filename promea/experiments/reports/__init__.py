"""Tables, figures and pages from the results of a sweep."""
