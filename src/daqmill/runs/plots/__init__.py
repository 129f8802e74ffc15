"""The numbers behind the plots of the page and the report, for open and for stored runs."""
