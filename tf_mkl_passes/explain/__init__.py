"""Shows a report, in figures and drawings. Private."""
