"""The phases, and the passes that belong to no op family. Private."""
