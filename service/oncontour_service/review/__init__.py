"""What the pages in the browser show, and the pages themselves."""
