"""Images that come one by one, by C-STORE or STOW-RS, gathered into jobs."""
