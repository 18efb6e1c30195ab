"""`milepost doctor`: checking a site's nodes before a job depends on them."""
