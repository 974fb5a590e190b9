"""From the files of an export to one checked series and its pixels."""
