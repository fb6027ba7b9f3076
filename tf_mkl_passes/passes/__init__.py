"""The passes, one rule family a file. Private."""
