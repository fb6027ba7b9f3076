"""What each target can run. Private."""
