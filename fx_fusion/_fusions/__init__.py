"""A folder for each fusion, beside the files that they share."""
