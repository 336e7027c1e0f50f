"""Workers on Ray, one limiter for all of them, and their shared study storage."""
